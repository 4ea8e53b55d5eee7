"""Choosing among an einsum's subscripts."""


def only(letters: str, among: str) -> str:
    return "".join(letter for letter in dict.fromkeys(letters) if letter in among)


def without(letters: str, among: str) -> str:
    return "".join(letter for letter in letters if letter not in among)
