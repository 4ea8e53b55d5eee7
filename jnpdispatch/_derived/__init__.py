"""What container authors would otherwise each write: defaults, derivations and parsers."""
