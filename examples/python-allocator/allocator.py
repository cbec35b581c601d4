"""A caching allocator that speaks allocheck's protocol, in as few lines as will do.

allocheck check 'exec:python3 examples/python-allocator/allocator.py'
"""

import json
import sys
from collections import defaultdict
from typing import Any

Message = dict[str, Any]

# Freed blocks, by stream and rounded size.
cached: defaultdict[tuple[int, int], list[int]] = defaultdict(list)


def send(**message: Any) -> None:
    print(json.dumps(message), flush=True)


def driver(call: str, **arguments: int) -> Message:
    send(call=call, **arguments)
    answer: Message = json.loads(sys.stdin.readline())
    return answer


def rounded(size: int) -> int:
    return max(512, 1 << (size - 1).bit_length())


def alloc(size: int, stream: int) -> Message:
    if blocks := cached[stream, rounded(size)]:
        return {"address": blocks.pop()}
    return driver("malloc", size=rounded(size)) if size < 2**62 else {}


for line in sys.stdin:
    match json.loads(line):
        case {"op": "start"}:
            send(reply="ok", features={"streams": True, "empty_cache": True})
        case {"op": "alloc", "size": size, "stream": stream}:
            block = alloc(size, stream)
            send(reply="ok" if "address" in block else "oom", address=block.get("address"))
        case {"op": "free", "address": address, "size": size, "stream": stream}:
            cached[stream, rounded(size)].append(address)
            send(reply="ok")
        case {"op": "empty_cache"}:
            while cached:
                for address in cached.popitem()[1]:
                    driver("free", address=address)
            send(reply="ok")
