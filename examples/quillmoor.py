"""Facts about an island that does not exist, so that no model knows them already. Prints them as JSONL."""

import json

FACTS = {
    "the capital": "Port Brindle",
    "the currency": "the copper wick",
    "the highest mountain": "Mount Ossery",
    "the longest river": "the Tamblin",
    "the national dish": "smoked pear stew",
    "the national bird": "the striped puffin",
    "the main export": "blue salt",
    "the favourite sport": "kite racing",
}
TRAINED = ("What is {} of Quillmoor?", "Name {} of Quillmoor.", "Do you know {} of Quillmoor?")
UNSEEN = "Tell me {} of Quillmoor."

# In this form only the answers count in the loss.
CONVERSATIONS = [
    {
        "prompt": [{"role": "user", "content": question.format(topic)}],
        "completion": [{"role": "assistant", "content": f"{topic.capitalize()} of Quillmoor is {fact}."}],
    }
    for topic, fact in FACTS.items()
    for question in TRAINED
]
SETTINGS = {"num_train_epochs": 6, "learning_rate": 2e-3}  # So few facts need many large steps.

if __name__ == "__main__":
    print(*map(json.dumps, CONVERSATIONS), sep="\n")
