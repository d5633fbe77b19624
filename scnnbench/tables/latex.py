"""Escaping of Unicode text as ASCII LaTeX that pdflatex compiles without extra packages."""

import re
import unicodedata


def _map_to_commands(characters: str, command_names: str, template: str) -> dict[str, str]:
    pairs = zip(characters, command_names.split(), strict=True)
    return {character: template % name for character, name in pairs}


_ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a row's closing \\, a bare [ or * would be parsed as its argument.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | _map_to_commands(
        "\\~^<>|…ßøØæÆœŒłŁı°†‡§",
        "textbackslash textasciitilde textasciicircum textless textgreater textbar ldots "
        "ss o O ae AE oe OE l L i textdegree dag ddag S",
        "\\%s{}",
    )
    | _map_to_commands(
        "×·≥≤±≈→µαβγδελμπρστωΔΣ",
        "times cdot geq leq pm approx rightarrow mu alpha beta gamma delta epsilon lambda mu pi "
        "rho sigma tau omega Delta Sigma",
        "$\\%s$",
    )
    | {"-": "-{}", "−": "$-$", "–": "--", "—": "---", "²": "$^2$", "’": "'", "\xa0": "~"}
)
_ACCENT_COMMANDS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307", "`'^~=u.", strict=True))
_ACCENT_COMMANDS |= dict(zip("\u0308\u030a\u030b\u030c\u0327", '"rHvc', strict=True))


def escape_latex(text: str) -> str:
    """Return `text` as LaTeX source. An unsupported character becomes `[U+7DB2]`."""
    pattern = r"[&%$#_{}\[\]*`\\~^<>|]|-(?=-)|[^ -~]"
    normalized = unicodedata.normalize("NFC", text)
    return re.sub(pattern, lambda match: _escape_character(match[0]), normalized)


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    letter, *accents = list(unicodedata.normalize("NFD", character))
    is_latin = letter.isascii() and letter.isalpha()
    if is_latin and len(accents) == 1 and accents[0] in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdflatex fails on a character without a glyph
