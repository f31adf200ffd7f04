"""Prints the SDK's public names, parameters and base classes, a fact a line."""

import inspect

import triton_vllm_client as sdk


def parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = place if each.kind <= each.POSITIONAL_OR_KEYWORD else "keyword"
        default = "Retry()" if isinstance(each.default, sdk.Retry) else repr(each.default)
        required = each.default is each.empty and each.kind is not each.VAR_KEYWORD
        print(name, each.name, position, "required" if required else default)


for name in sdk.__all__:
    print(name)
    if not inspect.isclass(thing := getattr(sdk, name)) or name in ("Message", "Reason"):
        continue
    for base in thing.__mro__:
        print(name, "is", base.__name__)
    if name not in ("Stream", "HttpReply"):  # only the client makes these
        parameters(name, thing)
    for attribute, member in inspect.getmembers(thing):
        if not attribute.startswith("_") or attribute.startswith("__a"):
            print(f"{name}.{attribute}", "async" * inspect.iscoroutinefunction(member))
            if inspect.isfunction(member):
                parameters(f"{name}.{attribute}", member)
