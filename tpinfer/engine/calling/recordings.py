"""Runs a task on a recording. Rank 0 makes each round's questions, and all the ranks answer them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tpinfer.engine.client import Client
from tpinfer.engine.inputs.builder import RequestBuilder
from tpinfer.engine.outputs.step_output import StepOutput
from tpinfer.engine.request import Request
from tpinfer.errors import reading
from tpinfer.families.lines import LineReader
from tpinfer.messages import MediaPart, Turn
from tpinfer.options import PartOptions, RequestOptions
from tpinfer.planner.job import context_limit
from tpinfer.planner.prompting import HINT, Remarks
from tpinfer.recording.asking import Question, Reply, Round, Studio, Task
from tpinfer.recording.journal import Journal

#: The task has used these to choose the frames and the lines, so a single question goes without them.
USED_BY_TASK: dict[str, Any] = dict.fromkeys(
    ("video_start", "video_end", "fps", "max_frames", "frame_selection", "subtitles", "transcribe")
)


class TaskRun:
    """Rank 0's side of a task."""

    def __init__(
        self,
        client: Client,
        start: Callable[[Studio], Task[Any]],
        options: RequestOptions,
        builder: RequestBuilder | None = None,
        lines: LineReader | None = None,
        resumes: bool = True,
    ) -> None:
        """A server has a `builder` and `lines` that keep to its limits, and leaves nothing on disk to resume from."""
        self.client = client
        self.builder = builder or client.builder
        setup = self.builder.setup
        files = setup.blueprint.files
        self.journal = Journal((files.identity(), files.adapter_identity(), setup.model_options, options), resumes)
        context, _ = context_limit(setup.family, setup.options)
        studio = Studio(setup.family.prompter, options, lines or self.builder.lines, context, self.journal.add_video)
        self.task = start(studio)
        self.options = replace(options, **USED_BY_TASK)
        self.remarks = Remarks(one_of_many=True, passed_over={HINT})
        self.round = Round("", [])
        self.replies: list[Any] | None = None
        #: The places in the round of the questions that no earlier run has answered.
        self.unanswered: list[int] = []
        self.result: Any = None

    def next_round(self) -> int:
        """Return how many questions the engine is to answer next, or 0 if the task has ended."""
        while True:
            with reading("The video"):
                try:
                    self.round = self.task.send(self.replies)  # type: ignore[arg-type]
                except StopIteration as ended:
                    self.result = ended.value
                    self.journal.delete()
                    return 0
            self.replies = list(map(self.journal.earlier, self.round.questions))
            self.unanswered = [place for place, reply in enumerate(self.replies) if reply is None]
            if self.unanswered:
                return len(self.unanswered)

    def build(self, number: int) -> Request:
        question = self.round.questions[self.unanswered[number]]
        options = self._options_for(question)
        video = [MediaPart(question.frames, PartOptions.pick(vars(options)), "video")] if question.frames else []
        turns = [Turn("user", (*video, question.text), {})]
        return self.builder.build(turns, options, lambda part: part.location, self.remarks)

    def take(self, output: StepOutput) -> None:
        assert self.replies is not None
        result = self.client.detokenizer.result(output)
        place = self.unanswered[output.request_id.number]
        self.replies[place] = reply = Reply(result.text, (result.choice_probabilities or {}).get("yes", 0.0))
        self.journal.add(self.round.questions[place], reply)

    def _options_for(self, question: Question) -> RequestOptions:
        """Thousands of questions would take too long if the model reasoned about each, unless the user asks."""
        options = self.options
        if options.thinking_budget is None and self.builder.prompter.think_ids:
            options = replace(options, thinking_budget=0)
        if question.max_tokens is None:
            return replace(options, choice=("yes", "no"))
        return replace(options, max_tokens=options.max_tokens or question.max_tokens + (options.thinking_budget or 0))
