"""Replacing words with their synonyms."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from lightning_reg.augment import draws
from lightning_reg.augment.base import Transform
from lightning_reg.core.arguments import Share, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.strength import Strength

_WORD = re.compile(r"\w+(?:['’]\w+)?")
_PARTS_OF_SPEECH = ("noun", "verb", "adj", "adv")
_WORDNET_FOLDERS = ("/usr/share/wordnet", "~/nltk_data/corpora/wordnet")


class SynonymReplacement(Transform):
    """Replace each word that has synonyms with one of them, with chance `p`. It takes a list of strings.

    Args:
        synonyms: A mapping from a word to its replacements; a text file with a group of synonyms on each line,
            separated by commas, semicolons or tabs; or a folder of WordNet's files. By default WordNet, from
            `WNSEARCHDIR` or where Debian or NLTK install it.
    """

    stage = "text"
    p = Strength(below=1, scales=False)

    @checked
    def __init__(self, p: Share = 0.1, synonyms: dict[str, list[str]] | Path | None = None) -> None:
        self.p = p
        table = synonyms if isinstance(synonyms, dict) else _read(synonyms)
        self._table = {word.casefold(): choices for word, choices in table.items() if choices}
        if not self._table:
            raise ArgumentError("synonyms", "holds no synonyms.")

    def __call__(self, texts: Sequence[str]) -> list[str]:
        if isinstance(texts, str):
            raise TypeError("SynonymReplacement takes a list of strings. For one, call transform([text])[0].")
        rng = draws.generator()

        def replace(match: re.Match[str]) -> str:
            choices = self._table.get(match[0].casefold())
            if not choices or rng.random() >= self.p:
                return match[0]
            choice = choices[rng.integers(len(choices))]
            return choice[0].upper() + choice[1:] if match[0][0].isupper() else choice

        return [_WORD.sub(replace, text) for text in texts]


def _read(path: Path | None) -> dict[str, list[str]]:
    candidates = [path] if path else filter(None, (os.environ.get("WNSEARCHDIR"), *_WORDNET_FOLDERS))
    for candidate in (Path(place).expanduser() for place in candidates):
        if (candidate / "index.noun").is_file():
            return _wordnet(candidate)
        if candidate.is_file():
            return _own_table(candidate)
    problem = f"{str(path)!r} is neither a file nor WordNet's folder." if path else "WordNet was not found."
    raise ArgumentError("synonyms", f"{problem} Install Debian's wordnet-base, or give a table of your own.")


def _own_table(path: Path) -> dict[str, list[str]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError:
        raise ArgumentError("synonyms", f"{str(path)!r} is not text in UTF-8. Save it with that encoding.") from None
    table: dict[str, list[str]] = {}
    for line in lines:
        group = [word for cell in re.split("[,;\t]", line) if (word := cell.strip(' "'))]
        for word in group:
            table.setdefault(word, []).extend(other for other in group if other != word)
    return table


def _wordnet(folder: Path) -> dict[str, list[str]]:
    """Take only each word's commonest sense: the synonyms of rare senses would change a sentence's meaning."""
    best: dict[str, tuple[int, list[str]]] = {}
    for part in _PARTS_OF_SPEECH:
        synsets = (folder / f"data.{part}").read_bytes()
        for line in (folder / f"index.{part}").read_text(encoding="utf-8").splitlines():
            word, *fields = line.split()
            # The licence is indented. Short words are mostly function words, listed for senses such as "he", helium.
            if line.startswith(" ") or len(word) < 4 or "_" in word:
                continue
            senses = int(fields[1])
            senses_seen_in_use, offset = int(fields[-senses - 1]), int(fields[-senses])
            if word not in best or senses_seen_in_use > best[word][0]:
                entry = synsets[offset : synsets.index(b"|", offset)].decode().split()
                lemmas = (
                    lemma.partition("(")[0].replace("_", " ") for lemma in entry[4 : 4 + 2 * int(entry[3], 16) : 2]
                )
                best[word] = senses_seen_in_use, [lemma for lemma in lemmas if lemma.casefold() != word]
    return {word: synonyms for word, (_, synonyms) in best.items()}
