"""Which commit a comment speaks of. A push can land between a comment and its delivery."""

from testyard.bot.store.sightings import Head, SeenPull
from testyard.forge.values import Comment, PullRequest


def note_head(seen: SeenPull, pull: PullRequest, when: float) -> None:
    updated = int(pull.updated.timestamp())
    # The later of two clocks, so that a slow one cannot date a head back.
    now = Head(updated, max(int(when), updated))
    known = seen.heads.get(pull.head_sha, now)
    seen.heads[pull.head_sha] = Head(min(known.updated, updated), min(known.recorded, now.recorded))


def why_not_approved(sha: str, seen: SeenPull, comment: Comment) -> str | None:
    """For `/ok to test SHA`. No refusal names the head, which the writer has not reviewed."""
    if sha == seen.head:
        return None
    if not seen.head.startswith(sha):
        return f"`{sha}` is not this pull request's head. Review the head, and approve that."
    if sum(head.startswith(sha) for head in seen.heads) > 1:
        return (
            f"More than one head has begun with `{sha}`. Review the head, and give its whole SHA."
        )
    if seen.heads[seen.head].recorded > comment.created.timestamp():
        return (
            f"I had not seen `{sha}` before this comment, and a short SHA can be forged. "
            "Give the whole SHA of the commit that you have reviewed."
        )
    return None
