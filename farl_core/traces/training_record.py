"""What a model was trained on, kept beside its weights as hashes of each prompt's phrases.

A text is cut into phrases after each sentence and before each capitalised word. Those cuts depend
on the text alone, so a question has the same phrases whatever stands around it. Only an edge that
is not itself a cut, such as a last word with no full stop, can merge with the words beside it.
"""

import base64
import re
import zlib
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, reduce
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias
from unicodedata import normalize
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from farl_core.questions import PROMPT_ID_PREFIX, Question
from farl_core.traces.storage import RESTORE, DamagedError, read_document, to_plain, write_document

FILE = "farl_training.json"
FORMAT = 2
_CAPITAL = "[A-ZÀ-ÖØ-Þ\u0391-\u03a9\u0410-\u042f]"
_STOPS = ".?!:;。\n"
_WORD_START = rf"(?<![A-Z])(?={_CAPITAL})|(?={_CAPITAL}[a-z])"
_CUT = re.compile(rf"\(?\b[A-Z][).:]|\([a-z]\)|[{_STOPS}]|{_WORD_START}")
# Cleaning a dataset often straightens its quotation marks.
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_TWO_OPTIONS = re.compile(r"(?m)^\W*A[).:] .+\n\W*B[).:] |\(A\) .+ \(B\) ")
# A phrase is 64 bits: a hash of its head, a hash of the whole, and its length in fours.
_HEAD_CHARACTERS, _HEAD_SHIFT, _LENGTH_BITS = 16, 38, 6
_LONGEST = 2**_LENGTH_BITS - 1
# Markers, which take the place of a phrase of no length.
_END_OF_ROW, _LISTS_OPTIONS = 0, _LONGEST + 1
# A phrase that stands in more rows than this belongs to their template.
_MOST_REPEATS = 100

_Rows: TypeAlias = NDArray[np.int32]


class Part(StrEnum):
    """Whether the model was trained on a question. Without a training record, it is `ALL`."""

    ALL = "all"
    TRAINED_ON = "trained-on"
    POSSIBLY_TRAINED_ON = "possibly trained-on"  # The record cannot tell.
    HELD_OUT = "held-out"

    @classmethod
    def apart(cls, present: Collection["Part"]) -> list["Part"]:
        """The parts that get their own figures beside a set's: none, if all of it is held out."""
        trained = cls.TRAINED_ON in present or cls.POSSIBLY_TRAINED_ON in present
        return [part for part in cls if part in present] if trained else []

    def of_set(self, label: str) -> str:
        return label if self is Part.ALL else f"{label} ({self})"


@dataclass(frozen=True)
class TrainingRecord:
    """Lets every later measurement show trained-on and held-out questions apart.

    Attributes:
        method: farl, grpo, sft or sham.
        base_model: The model that training began from.
        questions: The digest of each trained question or prompt, by id, `base_model`'s included.
        seconds: The time spent training, over all resumptions.
        step: How many steps this training had taken, if that was stored.
        phrases: The hashes of their phrases, compressed, in Base64.
        searchable: False if some prompts have no phrases here, so that nothing can be ruled out.
    """

    method: str
    base_model: str
    questions: dict[str, str]
    seconds: float
    step: int | None = None
    phrases: str = field(default="", repr=False)
    searchable: bool = True

    def part_of(self, question: Question) -> Part:
        """By content and not by id, since MMLU repeats test questions in its validation split."""
        if question.digest in self._digests or self._index.contains(question):
            return Part.TRAINED_ON
        if not self.searchable or self._index.resembles(question, self._has_prompts):
            return Part.POSSIBLY_TRAINED_ON
        return Part.HELD_OUT

    @cached_property
    def _digests(self) -> frozenset[str]:
        return frozenset(self.questions.values())

    @cached_property
    def _has_prompts(self) -> bool:
        return any(name.startswith(PROMPT_ID_PREFIX) for name in self.questions)

    @cached_property
    def _index(self) -> "PhraseIndex":
        return PhraseIndex(np.frombuffer(_unpacked(self.phrases), np.uint64))

    def save(self, model_folder: Path) -> None:
        write_document(model_folder / FILE, FORMAT, to_plain(self))

    @classmethod
    def read(cls, model_folder: Path) -> "TrainingRecord":
        return read_document(model_folder / FILE, FORMAT, cls, {1: _from_format_1})

    @classmethod
    def find(cls, model_folders: Iterable[Path | str | None]) -> "TrainingRecord | None":
        """The record in the first of these folders that has one."""
        for folder in model_folders:
            if folder and Path(folder, FILE).is_file():
                return cls.read(Path(folder))
        return None


class TrainedQuestions:
    """The questions and prompts that a training has met so far, on top of an earlier record's."""

    def __init__(self, earlier: TrainingRecord | None = None) -> None:
        self._questions = dict(earlier.questions) if earlier else {}
        self._hashes = array("Q", _unpacked(earlier.phrases) if earlier else b"")
        self._searchable = earlier.searchable if earlier else True

    def add(self, questions: Iterable[Question]) -> None:
        for question in questions:
            name, digest = question.id, question.digest
            if self._questions.get(name, digest) != digest:  # Two files may use the same ids.
                name = f"{name}/{digest}"
            if name not in self._questions:
                self._questions[name] = digest
                self._hashes.extend(hashed_row(question))

    def record(
        self, method: str, base_model: str, seconds: float, step: int | None = None
    ) -> TrainingRecord:
        phrases = base64.b64encode(zlib.compress(self._hashes, level=1)).decode()
        questions = dict(self._questions)
        return TrainingRecord(
            method, base_model, questions, seconds, step, phrases, self._searchable
        )


def _unpacked(phrases: str) -> bytes:
    try:
        return zlib.decompress(base64.b64decode(phrases)) if phrases else b""
    except (ValueError, zlib.error) as error:
        raise DamagedError.at(FILE, f"phrases: {error}", RESTORE) from error


def _from_format_1(stored: dict[str, Any]) -> None:
    """Format 1 has only a digest of a user's whole prompt, and nothing if the row had no answer."""
    names = stored["questions"]
    has_prompts = any(name.startswith(PROMPT_ID_PREFIX) for name in names)
    stored["searchable"] = bool(names) and not has_prompts


def hashed_row(question: Question) -> list[int]:
    """What a training record keeps of a question or a prompt."""
    lists_options = question.choices or _TWO_OPTIONS.search(question.text)
    markers = [_LISTS_OPTIONS, _END_OF_ROW] if lists_options else [_END_OF_ROW]
    return _hashes(question.text, *question.choices) + markers


def _phrases(text: str) -> list[str]:
    pieces = _CUT.split(normalize("NFKC", text).translate(_STRAIGHT))
    return [phrase for piece in pieces if (phrase := "".join(piece.casefold().split()))]


def _hashes(*texts: str) -> list[int]:
    return [_hash(phrase) for text in texts for phrase in _phrases(text)]


def _hash(phrase: str) -> int:
    head = crc32(phrase[:_HEAD_CHARACTERS].encode(errors="replace")) >> _LENGTH_BITS
    whole = crc32(phrase.encode(errors="replace"))
    return head << _HEAD_SHIFT | whole << _LENGTH_BITS | min(len(phrase) // 4, _LONGEST)


class PhraseIndex:
    """The rows that hold each phrase. It is built from many `hashed_row`s, end to end."""

    def __init__(self, hashes: NDArray[np.uint64]) -> None:
        self._hashes = hashes
        self._bounds = np.append(0, np.flatnonzero(hashes == _END_OF_ROW) + 1)
        sizes, starts = np.diff(self._bounds), self._bounds[:-1]
        self._all = np.arange(len(starts), dtype=np.int32)
        order = np.argsort(hashes, kind="stable")
        self._sorted, self._rows = hashes[order], np.repeat(self._all, sizes)[order]
        # A row's own text is its rarest phrases. The others come from a template.
        counts = np.unique(self._sorted, return_counts=True)[1].astype(np.int32)
        repeats = np.empty(len(hashes), np.int32)
        repeats[order] = np.repeat(counts, counts)
        lengths = (hashes & np.uint64(_LONGEST)).astype(np.int32)
        repeats[lengths == 0] = len(hashes)
        lengths[repeats > np.repeat(np.minimum.reduceat(repeats, starts), sizes)] = 0
        self._own_lengths, self._own_totals = lengths[order], np.add.reduceat(lengths, starts)

    def contains(self, question: Question) -> bool:
        """Whether one row has each of the question's paragraphs whole, and all of its choices."""
        paragraphs = [array("Q", _hashes(each)) for each in question.text.split("\n\n")]
        rows = self._rows_with(chain(*paragraphs, _hashes(*question.choices)))
        texts = (self._hashes[self._bounds[row] : self._bounds[row + 1]].tobytes() for row in rows)
        return any(paragraphs) and any(
            all(p.tobytes() in text for p in paragraphs) for text in texts
        )

    def resembles(self, question: Question, edges_may_merge: bool) -> bool:
        """Whether a row could still be this question, with its edges or choices in another form."""
        rows = np.append(self._may_hold(question.text, edges_may_merge), self._overlap(question))
        if question.is_free_form:
            return bool(len(rows))
        # A stem such as "Which is true?" above other options is another question.
        with_options = _common(rows, self._rows_with([_LISTS_OPTIONS]))
        telling = (question.choices[0], question.choice(question.answer))
        return len(with_options) < len(rows) or any(
            len(_common(with_options, self._rows_with(_hashes(choice)))) for choice in telling
        )

    def _may_hold(self, text: str, edges_may_merge: bool) -> _Rows:
        """The rows that have every phrase which the words around the text cannot change."""
        text, phrases = normalize("NFKC", text).strip(), _phrases(text)
        if edges_may_merge and not re.match(_CAPITAL, text):
            phrases = phrases[1:]
        if not (edges_may_merge and phrases and text[-1] not in _STOPS):
            return self._rows_with(map(_hash, phrases))
        *closed, last = phrases
        rows = self._rows_with(map(_hash, closed))
        if len(last) < _HEAD_CHARACTERS:
            return rows
        head = _hash(last) >> _HEAD_SHIFT << _HEAD_SHIFT
        return _common(self._rows[self._span(head, head | 2**_HEAD_SHIFT - 1)], rows)

    def _overlap(self, question: Question) -> _Rows:
        """The rows that share half of their own text with the question, or half of its text."""
        hashes = set(_hashes(question.text, *question.choices))
        spans = (self._span(each, each) for each in hashes)
        at = [i for s in spans if s.stop - s.start <= _MOST_REPEATS for i in range(s.start, s.stop)]
        rows, which = np.unique(self._rows[at], return_inverse=True)
        shared = np.bincount(which, self._own_lengths[at])
        shorter = np.minimum(self._own_totals[rows], sum(each & _LONGEST for each in hashes))
        return np.asarray(rows[(shared > 0) & (2 * shared >= shorter)])

    def _rows_with(self, hashes: Iterable[int]) -> _Rows:
        rarest_first = sorted((self._rows[self._span(each, each)] for each in hashes), key=len)
        return reduce(_common, rarest_first) if rarest_first else self._all

    def _span(self, lowest: int, highest: int) -> slice:
        find = self._sorted.searchsorted
        return slice(find(np.uint64(lowest)), find(np.uint64(highest), "right"))


def _common(few: _Rows, ascending: _Rows) -> _Rows:
    """An intersection that takes time by `few` alone, since a template's phrase is in every row."""
    return np.asarray(few[ascending.searchsorted(few) < ascending.searchsorted(few, "right")])
