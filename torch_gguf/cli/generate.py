"""Stream a model's answer to a prompt."""

import argparse
import sys

from torch_gguf.cli.answering import add_answer_arguments, generation_settings, load_answerer, without_collection, write
from torch_gguf.cli.arguments import add_model_arguments, read_standard_input, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", type=text, help="a message for the model, or - to read it from standard input")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add_answer_arguments(parser)


@without_collection()
def run(options: argparse.Namespace) -> None:
    from torch_gguf.hf.decoding.streaming import stream
    from torch_gguf.hf.tokenizer.prompting import encode_prompt

    prompt = read_standard_input() if options.prompt == "-" else options.prompt
    model, tokenizer, images = load_answerer(options)
    encoded = encode_prompt(tokenizer, prompt, options.system, options.raw, images)
    answer = stream(model, tokenizer, encoded, write, **generation_settings(options))

    print(flush=True)
    report = f"prompt: {len(encoded.ids)} tokens, {len(encoded.ids) / answer.first_token_seconds:.1f} tokens/s"
    if (count := len(answer.ids)) > 1:
        report += f"; answer: {count} tokens, {(count - 1) / answer.decoding_seconds:.1f} tokens/s"
    print(report, file=sys.stderr)
