"""Notes in result files and caches, including those that were stored without a kind."""

from conceptlens.core.notes import Assumption, Doubt, Note

# Phrases of the commonest assumptions, as they were worded while notes had no kind. Any other
# note without a kind is a doubt, since to show a doubt quietly would be the worse mistake.
_ASSUMPTION_PHRASES = (
    "The model does not say what its outputs are",
    "The model gives no logits",
    "The model gives no probabilit",
    "The model gives probabilities of exactly 0 or 1",
    "The model is not known to give probabilities",
    "No target was given",
    "With no reference data, masked entries were set to zero",
    "was read with its channels along axis",
    "If that is wrong, set players=",
    "The images differ in size, so all were resized",
    "The text is long, so its sentences are the players",
    "These are the words of the strongest sentences",
    "“The others” is not an interaction",
    "Scores were taken from the cache",
    "No work was shared between masks",
    "Both encoders ran on every masked pair",
    "so each input ran alone",
    "Each CAV compares one concept with the others",
    "To first order, the edit changes",
    "The random examples are crops of the inputs",
    "clusters recur in enough of the inputs",
    "Left out: ",
)


def encode_note(note: Note) -> dict[str, str]:
    """For example ``{"doubt": text}``."""
    return {note.kind: str(note)}


def decode_note(stored: dict[str, str] | str) -> Note:
    """The inverse of ``encode_note``. A note that is only text gets its kind from its words."""
    if isinstance(stored, Note):
        return stored
    if isinstance(stored, str):
        is_assumption = any(phrase in stored for phrase in _ASSUMPTION_PHRASES)
        return Assumption(stored) if is_assumption else Doubt(stored)
    return Assumption(stored["assumption"]) if "assumption" in stored else Doubt(stored["doubt"])
