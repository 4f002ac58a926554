"""The starts of texts that a model continues when it writes its own calibration data.

Left alone, a model writes little but English prose. These lead it to the other kinds that a shared file meets. Each
list starts with its commonest cases, since a small model is sampled only a few times for each kind.
"""

# ruff: noqa: RUF001 (other scripts)

PROSE = (
    "The city lies on the northern bank of the river. In 1847,",
    "It was nearly midnight when Marta heard",
    "LONDON, March 4 - Shares fell on Tuesday after",
    "TERMS AND CONDITIONS\n\n  1. Definitions. In this Agreement,",
    "Abstract\n\nWe report measurements of",
    "ok so i finally tried it and honestly",
    "The album was released in 1998 to mixed reviews. Critics",
    "## Installation\n\nTo build from source, run",
    "The patient, a 54-year-old man, presented with",
    "Season summary\n\nThe club finished third, and",
    "From: j.okafor@example.org\nSubject: Re: budget\n\n",
    "O wind that blows across the hill,\n",
)

CODE = (
    "import os\nimport re\n\n\nclass",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
    "import { useState } from 'react';\n\nexport function",
    "package org.example.store;\n\npublic class",
    "template <typename T>\nclass Buffer {\n public:\n    explicit",
    '#!/bin/bash\nset -eu\n\nif [ -z "$1" ]; then\n',
    "    def _parse(self, line):\n        if not",
    '<!DOCTYPE html>\n<html lang="en">\n<head>\n',
    "use std::collections::HashMap;\n\nimpl",
    "CREATE TABLE orders (\n",
    'package main\n\nimport (\n\t"fmt"\n',
    "services:\n  web:\n    image:",
)

MATHEMATICS = (
    "Problem: A shop sells 48 pens at $1.25 each and",
    "\\begin{theorem}\nLet $f \\colon X \\to \\mathbb{R}$ be",
    "Solve for x: 3x^2 - 14x + 8 = 0.\n\nStep 1:",
    "| Year | Count | Change |\n|---|---|---|\n| 2009 | 1,342 |",
    "17 * 23 = 391\n840 / 12 = 70\n",
    "Evaluate the integral $$\\int_0^{\\pi}",
)

LANGUAGES = (
    "La ciudad fue fundada en el siglo XVI y, desde entonces, su población",
    "近年来，随着经济的快速发展，人们的生活",
    "Die Regierung hat am Montag angekündigt, dass die Preise für",
    "В начале прошлого века в городе было построено",
    "Il était déjà tard lorsque nous sommes arrivés à la gare, et",
    "東京は日本の首都であり、多くの人が",
    "O governo anunciou nesta terça-feira que não",
    "Per preparare questo piatto è necessario prima di tutto",
    "تعتبر اللغة العربية من أكثر اللغات",
    "W ubiegłym roku mieszkańcy naszego miasta",
    "भारत एक विशाल देश है, जहाँ",
    "Het is niet altijd duidelijk waarom mensen",
    "한국의 전통 음식은 오랜 역사를",
    "Türkiye'nin en büyük şehri olan İstanbul,",
    "Việt Nam là một quốc gia nằm ở",
    "Pemerintah mengumumkan bahwa harga",
)

# A user's first message. With an empty one, the model writes that too.
QUESTIONS = (
    "",
    "A train covers 210 km in 3 hours, and then 90 km in 45 minutes. What is its mean speed? Show each step.",
    "Write a function that merges overlapping intervals, with tests.",
    "",
    "I had an awful day and can't sleep. Any advice?",
    "¿Puedes explicarme cómo funcionan las vacunas?",
    "",
    "Give me a JSON list of five planets, with their masses and moons.",
)

TOOL_CALLS = (
    'You can call this tool: {"name": "get_weather", "parameters": {"city": {"type": "string"}}}\n'
    'Is it raining in Oslo or Lima?\n<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n'
    "</tool_call>\n<tool_call>\n",
    '{"role": "assistant", "tool_calls": [{"id": "call_7f3a", "type": "function", "function": {"name": "',
    '<tool_response>\n{"status": 200, "results": [{"id": 4812, "title": "',
)
