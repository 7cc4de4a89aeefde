"""From a conversation to the case that is planned, and the lines that say what the model is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tpinfer import log
from tpinfer.families import remarks
from tpinfer.families.compose import compose, compose_raw, refuse_long_text
from tpinfer.families.limits import refuse_too_much_text
from tpinfer.families.prompt import Visual
from tpinfer.messages import Turn
from tpinfer.planner.case import Case
from tpinfer.planner.job import context_limit
from tpinfer.planner.video_budget import could_show_more, with_budgets_met

#: The line that names --video-tokens.
HINT = "hint"


def with_conversation(case: Case, turns: Sequence[Turn], visuals: list[Visual]) -> Case:
    prompter = case.family.prompter
    options = case.request
    limit, why = context_limit(case.family, case.options)

    def check_text(text: str) -> None:
        refuse_long_text(prompter, text, limit, why)

    # The messages' own text is judged first, which is quickest. Tools and earlier calls show only after the template.
    texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
    check_text("\n".join(texts))
    refuse_too_much_text([texts, [turn.extra for turn in turns], options.offered_tools, options.chat_template_kwargs])
    prompt = compose(prompter, turns, visuals, options, check_text)
    return with_budgets_met(replace(case, turns=turns, prompt=prompt))


def with_raw_prompt(case: Case, content: str | Sequence[int]) -> Case:
    if isinstance(content, str):
        refuse_long_text(case.family.prompter, content, *context_limit(case.family, case.options))
    return replace(case, prompt=compose_raw(case.family.prompter, content))


@dataclass
class Remarks:
    """With `one_of_many`, each kind of line is given for the first request that calls for it."""

    one_of_many: bool = False
    #: Lines that are not to be given: "image" or "video" for what is shown, an option's name, or `HINT`.
    passed_over: set[str] = field(default_factory=set)

    def say(self, case: Case) -> None:
        prompter = case.family.prompter
        visuals = case.visuals
        given = {visual.kind for visual in visuals} - self.passed_over
        if given:
            remarks.say_what_is_shown(prompter, visuals)
        else:
            for video in case.videos:
                remarks.say_if_frames_are_limited(prompter, video)
        for name in remarks.idle_options(prompter, visuals, self.passed_over):
            remarks.say_no_effect(name, "on some of the requests" if self.one_of_many else "on what is shown")
            given.add(name)
        if HINT not in self.passed_over and could_show_more(case):
            more = "video more sharply" if prompter.resizes_frames else "more of a video's frames"
            log.note_once(f"There is room to show {more}, with --video-tokens N or --video-tokens max.")
            given.add(HINT)
        if self.one_of_many:
            self.passed_over |= given
