"""Required calls with a released tokenizer, in which the tags around a call are tokens of their own."""

import pytest

from tests.support.engines import family_of
from tpinfer.engine.inputs.call_grammar import call_grammar
from tpinfer.engine.sampling.guide import GrammarCompiler
from tpinfer.options import RequestOptions

ZOOM = {"properties": {"by": {"$ref": "#/$defs/step"}}, "required": ["by"], "$defs": {"step": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": ZOOM}}]
CALL = '<tool_call>\n{"name": "zoom", "arguments": {"by": 2}}\n</tool_call>'


@pytest.fixture(scope="module")
def accepts(shared):
    prompter = family_of(shared("models/Qwen3-VL-4B-Instruct")).prompter
    compiler = GrammarCompiler(prompter)

    def check(text, **options):
        matcher = compiler.compile(call_grammar(prompter, RequestOptions(tools=TOOLS, **options))).matcher
        return matcher.consume_tokens(prompter.tokenizer.encode(text)) and matcher.is_accepting()

    return check


def test_a_required_call_is_written_as_the_model_writes_one(accepts):
    assert accepts(CALL, tool_choice="zoom") and accepts(f"{CALL}\n{CALL}", tool_choice="required")
    assert not accepts(f"{CALL}\n{CALL}", tool_choice="required", parallel_tool_calls=False)
    assert not accepts(CALL.replace("2", '"a"'), tool_choice="required") and not accepts("Hi", tool_choice="required")


def test_with_a_schema_the_answer_is_a_call_or_that_json(accepts):
    schema = {"json_schema": {"type": "array"}}
    assert accepts(CALL, **schema) and accepts("[1, 2]", **schema) and not accepts("Hi", **schema)
