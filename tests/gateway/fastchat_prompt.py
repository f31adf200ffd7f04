"""What FastChat does with a conversation template in its separator style 5."""


def build_prompt(conv, messages):
    assert conv["sep_style"] == 5
    system = [message["content"] for message in messages if message["role"] == "system"]
    prompt = conv["system_template"].format(system_message=(system or [conv["system_message"]])[0])
    turns = [message["content"] for message in messages if message["role"] != "system"]
    for number, content in enumerate(turns):
        prompt += conv["roles"][number % 2] + content + conv["sep2" if number % 2 else "sep"]
    return prompt + conv["roles"][1]
