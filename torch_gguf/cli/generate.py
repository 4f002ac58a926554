"""Stream a model's answer to a prompt."""

import argparse
import sys

from torch_gguf.cli.answering import add_answer_arguments, load_answerer, sampling_of, without_collection, write
from torch_gguf.cli.arguments import add_model_arguments, read_standard_input, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", type=text, help="a message for the model, or - to read it from standard input")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add_answer_arguments(parser)


@without_collection()
def run(options: argparse.Namespace) -> None:
    from torch_gguf.chat.job import Request
    from torch_gguf.hf.tokenizer.prompting import encode_prompt

    prompt = read_standard_input() if options.prompt == "-" else options.prompt
    engine, tokenizer, images = load_answerer(options, None)
    encoded = encode_prompt(tokenizer, prompt, options.system, options.raw, images)
    job = engine.answer(Request(encoded, sampling_of(options, engine), options.max_new_tokens), write)

    print(flush=True)
    start, first = job.times[:2]
    report = f"prompt: {len(encoded.ids)} tokens, {len(encoded.ids) / (first - start):.1f} tokens/s"
    if job.generated > 1:
        report += f"; answer: {job.generated} tokens, {(job.generated - 1) / (job.times[-1] - first):.1f} tokens/s"
    if job.drafted:
        report += f"; drafts: {job.accepted} of {job.drafted} tokens accepted"
    print(report, file=sys.stderr)
