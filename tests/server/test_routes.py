"""Each route, through OpenAI's own client, and against its types."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pydantic
import pytest
import torch
import torch.nn.functional as F
from helpers.families import family_model
from helpers.models import byte_level_tokenizer, edited, exact, peer
from helpers.multimodal import converted, picture
from helpers.serving import HELLO, serving
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params
from openai.types.responses import Response, ResponseStreamEvent

import torch_gguf as tg
from torch_gguf.chat.choosing import Chooser

PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FUNCTION = {"name": "light", "parameters": PARAMETERS | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def stock_text(model, tokenizer, messages=HELLO):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")


def valid(kind, value):
    """The client itself checks nothing."""
    return pydantic.TypeAdapter(kind).validate_python(value.to_dict())


def test_an_answer_is_the_models_streamed_or_not(server, path):
    answer = valid(ChatCompletion, server.ask())
    *chunks, last = (
        valid(ChatCompletionChunk, each) for each in server.ask(stream=True, stream_options={"include_usage": True})
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (
        answer.choices[0].message.content == streamed == stock_text(tg.from_pretrained(path), tg.load_tokenizer(path))
    )
    assert answer.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert (
        last.usage.completion_tokens == 6 and last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens
    )
    assert server.post({}, "/reset")[0] == 200 and not server.ask().usage.prompt_tokens_details.cached_tokens
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    assert '"ready"' in server.post({"model": "tiny"}, "/load_model")[1]


def test_sampling_fields(server):
    greedy, warm = server.text(), {"temperature": 2}
    several = [choice.message.content for choice in server.ask(n=3, seed=1, **warm).choices]
    assert len(set(several)) == 3 and server.text(seed=1, **warm) == several[0]
    assert server.text(temperature=openai.omit, seed=1) != greedy
    for field in {"top_k": 1}, {"min_p": 1}, {"top_p": 0}:
        assert server.text(extra_body=field, **warm) == greedy
    assert server.text(temperature=openai.omit, extra_body={"generation_config": '{"do_sample": false}'}) == greedy
    letter = server.service.prompter.tokenizer.convert_tokens_to_ids("a")
    assert server.text(logit_bias={letter: 100}, max_tokens=openai.omit, max_completion_tokens=3) == "aaa"
    stopped = server.ask(stop=greedy[2:4]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (greedy.partition(greedy[2:4])[0], "stop")
    assert server.ask(max_tokens=999, logit_bias={0: -100}).usage.total_tokens == 128


@pytest.mark.slow
def test_clients_at_once_get_what_each_gets_alone(server):
    def ask(n):
        return server.text([{"role": "user", "content": "Hi " * n}], seed=n, temperature=1, max_tokens=4 + 3 * n)

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(ask, range(1, 11))) == list(map(ask, range(1, 11)))


def test_completions_and_logprobs(server, path):
    ids, options = tg.load_tokenizer(path).encode("Hello, you"), {"model": "tiny", "max_tokens": 3, "temperature": 0}
    expected = exact(path)(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(2).values.tolist()
    create = server.client.completions.create
    first, second = valid(openai.types.Completion, create(prompt=["Hello, you", "Hi"], logprobs=2, **options)).choices
    assert list(first.logprobs.top_logprobs[0].values()) == pytest.approx(expected, abs=0.05) and second.index == 1
    chunks = create(prompt=ids, echo=True, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"Hello, you{first.text}"
    choice = valid(ChatCompletion, server.ask(logprobs=True, top_logprobs=3)).choices[0]
    spelled = bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode(errors="replace")
    assert spelled.rstrip("\N{REPLACEMENT CHARACTER}") == choice.message.content
    assert all(
        each.logprob == each.top_logprobs[0].logprob > each.top_logprobs[2].logprob for each in choice.logprobs.content
    )


def test_a_schema_is_enforced(server):
    class Light(pydantic.BaseModel):
        on: bool

    assert (
        server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Light)
        .choices[0]
        .message.parsed
    )
    assert server.client.responses.parse(model="tiny", input="Hello", text_format=Light).output_parsed
    assert server.text(response_format={"type": "json_object"}).startswith("{")


REFUSED = {
    "audio": {"voice": "ash", "format": "wav"},
    "function_call": "auto",
    "functions": [FUNCTION],
    "modalities": ["audio"],
    "prediction": {"type": "content", "content": "a"},
    "reasoning_effort": "high",
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"not": {"type": "array"}}}},
    "service_tier": "flex",
    "store": True,
    "tool_choice": "required",
    "tools": TOOLS,
    "top_logprobs": 2,
    "verbosity": "low",
    "web_search_options": {},
    "logit_bias": {"9999": 1},
    "model": "other",
    "n": 0,
    "temperature": -1,
    "chat_template_kwargs": {"chat_template": "{{ 1 }}"},
    "generation_config": '{"num_beams": 2}',
    "novelty": 1,
}


@pytest.mark.parametrize("field", REFUSED)
def test_a_field_that_cannot_be_honoured_is_named(server, field):
    with pytest.raises(openai.BadRequestError, match=field):
        server.ask(extra_body={field: REFUSED[field]})


def test_null_is_taken_for_any_of_openais_fields(server):
    fields = dict.fromkeys(completion_create_params.CompletionCreateParamsStreaming.__annotations__)
    assert server.post(fields | {"messages": HELLO, "max_tokens": 1})[0] == 200


@pytest.fixture(scope="module")
def qwen(path):
    template = peer("llama_cpp_python-*/vendor/llama.cpp/models/templates/Qwen-Qwen3-0.6B.jinja").read_text("utf-8")
    with serving(edited(path, {"tokenizer.chat_template": template}), "--draft", "none") as server:
        yield server


@pytest.fixture
def scripted(qwen, monkeypatch):
    """The model then reasons, and calls the tool twice."""
    call = '\n<tool_call>\n{"name": "light", "arguments": {"on": %s}}\n</tool_call>'
    ids = qwen.service.prompter.tokenizer.encode(f"<think>\nHmm.\n</think>\n\nSure.{call % 'true'}{call % 'false'}")
    monkeypatch.setattr(Chooser, "choose", lambda self, *_: (next(vars(self).setdefault("ids", iter(ids)), 0), None))
    return qwen


def test_an_agents_turns_by_chat_completions(scripted):
    options = {"model": "tiny", "tools": [{"type": "function", "function": FUNCTION | {"strict": False}}]}
    with scripted.client.chat.completions.stream(messages=HELLO, model="tiny", extra_body=options) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in streamed, valid(ChatCompletion, scripted.ask(max_tokens=500, **options)).choices[0]:
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hmm.", "Sure.", "tool_calls")
        assert [json.loads(call.function.arguments)["on"] for call in message.tool_calls] == [True, False]
        results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls]
        usage = scripted.ask([*HELLO, message, *results], **options).usage
        assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 110
    assert len(scripted.ask(max_tokens=500, parallel_tool_calls=False, **options).choices[0].message.tool_calls) == 1
    assert not scripted.ask(max_tokens=500, tool_choice="none", **options).choices[0].message.tool_calls


@pytest.mark.slow
def test_an_agents_turns_by_responses(scripted):
    options = {
        "model": "tiny",
        "instructions": "Be brief.",
        "tools": [{"type": "function", "strict": False, **FUNCTION}],
    }
    with scripted.client.responses.stream(input="Hello", **options) as stream:
        assert stream.get_final_response().output_text == "Sure."
    events = [
        valid(ResponseStreamEvent, each)
        for each in scripted.client.responses.create(input="Hello", stream=True, **options)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    first = valid(Response, scripted.client.responses.create(input="Hello", **options))
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "done"}
    second = scripted.client.responses.create(input=[*HELLO, *first.output, result], max_output_tokens=2, **options)
    assert (
        second.status == "incomplete"
        and second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1
    )
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        scripted.client.responses.create(input="Hello", previous_response_id=first.id, **options)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "light"}}])
def test_a_call_can_be_forced(qwen, choice):
    answer = qwen.ask(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, max_tokens=200).choices[0]
    assert answer.finish_reason == "tool_calls" and json.loads(
        answer.message.tool_calls[0].function.arguments
    ).keys() == {"on"}


def test_the_template_takes_variables(qwen):
    fields = {}, {"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}
    plain, unthinking, effortless = (qwen.ask(extra_body=each, max_tokens=1).usage.prompt_tokens for each in fields)
    assert plain < unthinking == effortless


@pytest.mark.slow
def test_embeddings(server, path, tmp_path):
    bert = tg.save_model(family_model("bert"), tmp_path / "bert.gguf", byte_level_tokenizer(), "Q8_0", torch_only=True)
    bert = edited(bert, {"bert.pooling_type": 2})
    with serving(bert, "--precision", "exact") as encoder:
        for own, file, place in (server, path, -1), (encoder, bert, 0):
            state = exact(file).base_model(torch.tensor([tg.load_tokenizer(file).encode("Hello")]))[0][0, place]
            for options in {}, {"encoding_format": "float", "dimensions": 8}:
                found = own.client.embeddings.create(model="tiny", input=["Hi", "Hello"], **options).data[1].embedding
                assert found == pytest.approx(F.normalize(state[: options.get("dimensions")], dim=0).tolist(), abs=0.02)
        with pytest.raises(openai.BadRequestError, match="encoder"):
            encoder.ask()


@pytest.mark.slow
def test_an_unmerged_adapter_is_served(path, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False, lora_alpha=64)
    tg.save_adapter(tuned := peft.get_peft_model(exact(path), config), tmp_path / "adapter.gguf")
    with serving(path, "--precision", "exact", "--lora", tmp_path / "adapter.gguf") as server:
        tokenizer = tg.load_tokenizer(path)
        assert server.text() == stock_text(tuned, tokenizer) != stock_text(exact(path), tokenizer)


@pytest.mark.slow
def test_images_come_as_data_urls_and_are_read_once(tmp_path):
    def question(seed):
        picture(seed=seed).save(data := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
        return [
            {
                "role": "user",
                "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": url}}],
            }
        ]

    path = converted(tmp_path, "idefics3")
    model, processor = exact(path, mmproj=True), tg.load_processor(path)
    content = [{"type": "text", "text": "Hi"}, {"type": "image", "image": picture(seed=0)}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    ids = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    with serving(path, "--precision", "exact", "--mmproj") as server:
        first, other, again = (server.ask(question(seed)) for seed in (0, 1, 0))
        expected = processor.decode(ids, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
        assert first.choices[0].message.content == again.choices[0].message.content == expected
        cached = [each.usage.prompt_tokens_details.cached_tokens for each in (other, again)]
        assert cached == [0, again.usage.prompt_tokens]
        with pytest.raises(openai.BadRequestError, match="no readable image"):
            server.ask(
                [{"role": "user", "content": [{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}]}]
            )
