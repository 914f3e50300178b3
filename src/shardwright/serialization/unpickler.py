"""A pickle reader that imports nothing and calls nothing.

`pickle.Unpickler` with a restricted `find_class` is not enough: a few altered bytes can make it allocate
gigabytes or overflow the C stack, and it cannot keep what it did not build.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from shardwright.serialization.inert import Call, Global, parts_of

MAX_BYTES = 256 << 20
MAX_OPERATIONS = 10_000_000
MAX_DEPTH = 200
_MAX_KEY_PARTS = 1000  # hashing a tuple visits every path through it
_MAX_INT_BYTES = 1024


class PickleError(Exception):
    """The bytes are not a pickle."""


class PickleCutError(PickleError):
    """The bytes end before the pickle does."""


class PickleLimitError(Exception):
    """The pickle passes one of the limits above."""


_U1, _U2, _U4, _U8, _I4 = (struct.Struct(f"<{code}") for code in "BHIQi")
_NUMBERS = {ord("K"): _U1, ord("M"): _U2, ord("J"): _I4, ord("G"): struct.Struct(">d")}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_EMPTY: dict[int, Callable[[], Any]] = {ord("}"): dict, ord("]"): list, 0x8F: set}
_PUT, _GET = {ord("q"): _U1, ord("r"): _U4}, {ord("h"): _U1, ord("j"): _U4}
_SKIPPED = {0x80: 1, 0x95: 8}  # PROTO and FRAME


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _long(data: bytes) -> int:
    if len(data) > _MAX_INT_BYTES:
        raise PickleLimitError(f"a number of more than {_MAX_INT_BYTES} bytes")
    return int.from_bytes(data, "little", signed=True)


# A length, then that many bytes.
_COUNTED: dict[int, tuple[struct.Struct, Callable[[bytes], Any]]] = {
    ord("X"): (_U4, _text),
    0x8C: (_U1, _text),
    0x8D: (_U8, _text),
    ord("U"): (_U1, _text),
    ord("T"): (_U4, _text),
    ord("C"): (_U1, bytes),
    ord("B"): (_U4, bytes),
    0x8E: (_U8, bytes),
    0x96: (_U8, bytearray),
    0x8A: (_U1, _long),
    0x8B: (_U4, _long),
}


def loads(data: bytes, persistent: Callable[[Any], Any], start: int = 0) -> tuple[Any, int]:
    """The value of the pickle (protocols 2 to 5) at `start`, and where it ends.

    `persistent` gives the value that each persistent id stands for.
    """
    value, end = evaluate(Machine(data, start, persistent), MAX_OPERATIONS)
    _check_depth(value)
    return value, end


def evaluate(machine: Machine, operations: int) -> tuple[Any, int]:
    """The value that a machine makes, and where its pickle ends."""
    start = machine.position
    try:
        value = machine.run(operations)
    except (IndexError, KeyError, TypeError, ValueError, AttributeError, struct.error) as error:
        if machine.position + 8 > len(machine.data):
            raise PickleCutError("it ends too soon") from error
        raise PickleError(f"it makes no sense at byte {machine.behind + machine.position - start}") from error
    return value, machine.position


class Machine:
    """Pickle's stack machine.

    Attributes:
        behind: How many of the pickle's bytes come before `data`.
        steps: By opcode. One that is neither here nor handled in line goes to `other`.
    """

    def __init__(self, data: bytes, position: int, persistent: Callable[[Any], Any]) -> None:
        self.data, self.position, self.persistent = data, position, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.behind, self.steps = 0, _STEPS

    def run(self, operations: int) -> Any:
        """The commonest opcodes are handled in line: model files have some forty for each tensor."""
        data, position, stack, memo, steps = self.data, self.position, self.stack, self.memo, self.steps
        try:
            for _ in range(operations):
                code = data[position]
                position += 1
                if code == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif form := _PUT.get(code):
                    memo[form.unpack_from(data, position)[0]] = stack[-1]
                    position += form.size
                elif form := _GET.get(code):
                    stack.append(memo[form.unpack_from(data, position)[0]])
                    position += form.size
                elif form := _NUMBERS.get(code):
                    stack.append(form.unpack_from(data, position)[0])
                    position += form.size
                elif step := steps.get(code):
                    step(self)
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                elif code in _COUNTED:
                    form, decode = _COUNTED[code]
                    start = position + form.size
                    position = start + form.unpack_from(data, position)[0]
                    if position > len(data):
                        raise PickleCutError("it ends too soon")
                    stack.append(decode(data[start:position]))
                elif code in _EMPTY:
                    stack.append(_EMPTY[code]())
                elif code == ord("c"):  # GLOBAL
                    start, position = position, len(data)  # if a line has no end, the pickle is cut
                    middle = data.index(b"\n", start)
                    position = data.index(b"\n", middle + 1) + 1
                    stack.append(Global(_text(data[start:middle]), _text(data[middle + 1 : position - 1])))
                elif code == ord("."):
                    return stack.pop()
                else:
                    self.position = position
                    self.other(code)
                    data, position = self.data, self.position
        finally:
            self.position = position
        raise PickleLimitError(f"more than {operations:,} operations")

    def other(self, code: int) -> None:
        """It may move `position`, and replace `data`."""
        if code not in _SKIPPED:
            raise PickleError(f"it has the opcode {code:#04x}, which torch.save never writes")
        self.position += _SKIPPED[code]

    def mark(self) -> None:
        if len(self.marks) > 2 * MAX_DEPTH:
            raise _too_deep()
        self.marks.append(len(self.stack))

    def marked(self) -> list[Any]:
        start = self.marks.pop()
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def call(self, new: bool = False, kwargs: dict[str, Any] | None = None) -> None:
        args = self.stack.pop()
        if not isinstance(args, tuple) or not isinstance(self.stack[-1], Global | Call):
            raise TypeError("not a call")
        self.stack[-1] = Call(self.stack[-1], args, new, kwargs)

    def stack_global(self) -> None:
        module, name = self.last(2)
        if not isinstance(module, str) or not isinstance(name, str) or "\n" in module + name:
            raise TypeError("not a name")
        self.stack.append(Global(module, name))

    def build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Call):
            raise TypeError("not an object")
        self.stack[-1].state = state

    def append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Call):
            target.items = target.items or []
            target = target.items
        list.extend(target, values)

    def assign(self, pairs: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Call):
            target.entries = target.entries or {}
            target = target.entries
        dict.update(target, zip(_keys(pairs[::2]), pairs[1::2], strict=True))

    def add(self) -> None:
        values = _keys(self.marked())
        set.update(self.stack[-1], values)


_STEPS: dict[int, Callable[[Machine], object]] = {
    ord("("): Machine.mark,
    ord("t"): lambda m: m.stack.append(tuple(m.marked())),
    0x85: lambda m: m.stack.append((m.stack.pop(),)),
    0x86: lambda m: m.stack.append(tuple(m.last(2))),
    0x87: lambda m: m.stack.append(tuple(m.last(3))),
    ord("R"): Machine.call,
    0x81: lambda m: m.call(new=True),
    0x92: lambda m: m.call(new=True, kwargs=dict.copy(m.stack.pop())),
    0x93: Machine.stack_global,
    ord("b"): Machine.build,
    ord("Q"): lambda m: m.stack.append(m.persistent(m.stack.pop())),
    ord("a"): lambda m: m.append(m.last(1)),
    ord("e"): lambda m: m.append(m.marked()),
    ord("s"): lambda m: m.assign(m.last(2)),
    ord("u"): lambda m: m.assign(m.marked()),
    0x90: Machine.add,
    0x91: lambda m: m.stack.append(frozenset(_keys(m.marked()))),
    ord("0"): lambda m: m.stack.pop(),
    ord("1"): Machine.marked,
}


def _keys(keys: list[Any]) -> list[Any]:
    """The keys, once it is known that hashing them is quick."""
    for key in keys:
        if isinstance(key, tuple | frozenset):
            parts = [key]
            for part in parts:
                if isinstance(part, tuple | frozenset):
                    if len(parts) + len(part) > _MAX_KEY_PARTS:
                        raise PickleLimitError(f"a dict key of more than {_MAX_KEY_PARTS} parts")
                    parts += part
    return keys


def _check_depth(root: Any) -> None:
    """Walk the value as a pickler would: depth first, and each object once."""
    seen: set[int] = set()
    path = [iter([root])]
    while path:
        for value in path[-1]:
            if type(value) in _NESTING and id(value) not in seen:
                if len(path) > MAX_DEPTH:
                    raise _too_deep()
                seen.add(id(value))
                path.append(iter(parts_of(value)))
                break
        else:
            path.pop()


_NESTING = {dict, list, tuple, set, frozenset, Call}


def _too_deep() -> PickleLimitError:
    return PickleLimitError(f"values nested more than {MAX_DEPTH} deep")
