"""What a comment can ask for. The values are tagged, so that a `Command` can be stored as JSON."""

from msgspec import Struct

from testyard.core.model.request import Selection


class Run(Struct, frozen=True, tag="run"):
    selection: Selection = Selection()


class Kill(Struct, frozen=True, tag="kill"):
    pass


class Skip(Struct, frozen=True, tag="skip"):
    reason: str  # the user's own text


class ReusePipeline(Struct, frozen=True, tag="reuse-pipeline"):
    pass


class OkToTest(Struct, frozen=True, tag="ok-to-test"):
    sha: str  # in lower case; seven digits or more
    with_secrets: bool = False


class Help(Struct, frozen=True, tag="help"):
    pass


class Mistake(Struct, frozen=True, tag="mistake"):
    reply: str  # Markdown that is safe to post


Command = Run | Kill | Skip | ReusePipeline | OkToTest | Help
