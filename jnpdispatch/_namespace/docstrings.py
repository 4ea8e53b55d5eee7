"""Rewriting one of JAX's docstrings for its mirror."""

import inspect
import re

_NUMPY_ALIAS = re.compile(r"np\.(?<![\w.]np\.)")
_JNP_ALIAS = re.compile(r"jnp\.(?<![\w.]jnp\.)")
_PROMPTS = (">>>", "...")


def _rewrite_text(text: str, renames: dict[str, str]) -> str:
    # NumPy's own "np." goes first, before ours takes that name.
    text = _NUMPY_ALIAS.sub("numpy.", text).replace("import numpy as np", "import numpy")
    text = _JNP_ALIAS.sub("np.", text)
    text = text.replace("import jax.numpy as jnp", "import jnpdispatch as np")
    for old, new in renames.items():
        text = text.replace(old, new)
    return text


def _rewrite_example(paragraph: str, renames: dict[str, str]) -> str:
    """Rewrite prose and code, but not the output that the code is expected to print."""
    lines, in_example = paragraph.split("\n"), False
    for i, line in enumerate(lines):
        is_code = line.lstrip().startswith(_PROMPTS if in_example else _PROMPTS[0])
        in_example = in_example or is_code
        if ("np" in line or "jax." in line) and (is_code or not in_example):
            lines[i] = _rewrite_text(line, renames)
    return "\n".join(lines)


def _import_numpy_for_examples(text: str) -> str:
    if "import numpy\n" in text or not re.search(r"(>>>|\.\.\.) .*(?<![\w.])numpy\.", text):
        return text
    return re.sub(r"(?m)^( *)>>> ", r"\1>>> import numpy\n\1>>> ", text, count=1)


def rewrite(doc: object, source: str, module: str, name: str) -> str:
    """The docstring of ``source.name``, pointed at ``module``. Any ``doc`` at all is accepted."""
    origin = f"Mirrors :obj:`{source}.{name}`."
    if not isinstance(doc, str) or not doc.strip():
        return origin
    doc = inspect.cleandoc(doc)
    ours = module.startswith("jnpdispatch")
    if not ours:  # in someone else's docstring, "np" and "jnp" mean what their author chose
        text = doc.replace(f"`{source}.", f"`{module}.").replace(f"`~{source}.", f"`~{module}.")
    elif source.startswith("jax.numpy") and "\n----" in doc and "jnp." not in doc:
        # NumPy's own function: its examples need NumPy's own arrays, so only the call is ours.
        text = _rewrite_paragraphs(doc, {f" numpy.{name}(": f" np.{name}("})
    else:
        renames = {"`jax.numpy.": "`jnpdispatch.", "`~jax.numpy.": "`~jnpdispatch."}
        if source.startswith("jax.numpy"):
            renames["jax.numpy."] = "np."
        else:
            renames |= {f"`{source}.": f"`{module}.", f"`~{source}.": f"`~{module}."}
            renames[f"{source}."] = f"np{module.removeprefix('jnpdispatch')}."
        text = _rewrite_paragraphs(doc, renames)
    summary, _, body = text.partition("\n\n")
    return "\n\n".join(filter(None, (summary, origin, body))).rstrip()


def _rewrite_paragraphs(doc: str, renames: dict[str, str]) -> str:
    prose, prompt, examples = doc.partition(">>>")
    paragraphs = [
        _rewrite_example(paragraph, renames)
        if ">>>" in paragraph
        else _rewrite_text(paragraph, renames)
        for paragraph in (prompt + examples).split("\n\n")
    ]
    text = _rewrite_text(prose, renames) + "\n\n".join(paragraphs)
    return _import_numpy_for_examples(text) if _NUMPY_ALIAS.search(examples) else text
