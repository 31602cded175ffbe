"""Paraphrases made by translating there and back."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from lightning_reg.augment import draws
from lightning_reg.augment.base import Transform
from lightning_reg.core.arguments import Probability, checked
from lightning_reg.core.errors import ArgumentError, first_line
from lightning_reg.core.extras import require
from lightning_reg.core.strength import Strength

_BATCH_SIZE = 32


class BackTranslation(Transform):
    """Replace each text with its round trip through another language, with chance `p`. It takes a list of strings.

    Each text is translated once, and kept on disk for later runs. `TextDataModule` calls `prepare` with the
    training split alone.

    Args:
        model: A Hugging Face sequence-to-sequence model, by name or folder.
        back_model: The one for the way back. By default `model` again, if that was given.
        prompt: Put before each text, for models that need one: "translate English to German: ".
        back_prompt: The same for the way back.
        cache: A folder; by default one beside torch's own cache.
    """

    stage = "text"
    p = Strength(high=1, scales=False)

    @checked
    def __init__(
        self,
        model: str | None = None,
        back_model: str | None = None,
        *,
        prompt: str = "",
        back_prompt: str = "",
        p: Probability = 0.5,
        cache: Path | None = None,
    ) -> None:
        if model and not back_model and not back_prompt:
            raise ArgumentError("back_model", "or back_prompt is needed, or both ways would be the same translation.")
        self.model = model or "Helsinki-NLP/opus-mt-en-de"
        self.back_model = back_model or model or "Helsinki-NLP/opus-mt-de-en"
        self.prompt, self.back_prompt, self.p = prompt, back_prompt, p
        key = hashlib.sha256(json.dumps([self.model, self.back_model, prompt, back_prompt]).encode()).hexdigest()
        self._file = (cache or Path(torch.hub.get_dir()).parent / "back-translation").expanduser() / f"{key[:16]}.jsonl"
        self._paraphrases: dict[str, str] = {}

    def prepare(self, texts: Iterable[str]) -> None:
        """Translate those of the texts that are not known yet."""
        wanted = set(texts) - self._paraphrases.keys()
        if wanted and self._file.exists():
            lines = self._file.read_text(encoding="ascii").splitlines()
            self._paraphrases |= dict(
                json.loads(line) for line in lines if line.endswith('"]')
            )  # a kill cuts one short
        if missing := sorted(wanted - self._paraphrases.keys(), key=lambda text: (len(text), text)):
            self._translate(missing)

    def _translate(self, texts: list[str]) -> None:
        there = _Translator(self.model, "model")
        back = there if self.back_model == self.model else _Translator(self.back_model, "back_model")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        for start in tqdm(range(0, len(texts), _BATCH_SIZE), "Back-translating", unit="batch", disable=None):
            batch = texts[start : start + _BATCH_SIZE]
            pairs = list(zip(batch, back(self.back_prompt, there(self.prompt, batch)), strict=True))
            self._paraphrases |= pairs
            with self._file.open("a", encoding="ascii") as file:
                file.write("".join(f"\n{json.dumps(pair)}" for pair in pairs))

    def __call__(self, texts: Sequence[str]) -> list[str]:
        self.prepare(texts)
        chosen = draws.generator().random(len(texts)) < self.p
        return [(swap and self._paraphrases[text].strip()) or text for text, swap in zip(texts, chosen, strict=True)]


class _Translator:
    def __init__(self, name: str, argument: str) -> None:
        transformers = require("transformers", "text")
        try:
            with torch.random.fork_rng(devices=[]):  # a run must not depend on whether the cache was warm
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
                self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise ArgumentError(argument, f"cannot load {name!r}: {first_line(error)}") from None
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")

    def __call__(self, prompt: str, texts: list[str]) -> list[str]:
        inputs = self._tokenizer([prompt + text for text in texts], padding=True, truncation=True, return_tensors="pt")
        limit = 2 * inputs["input_ids"].shape[1] + 8
        outputs = self._model.generate(
            **inputs.to(self._model.device), max_new_tokens=limit, do_sample=False, num_beams=1
        )
        return self._tokenizer.batch_decode(outputs, skip_special_tokens=True)
