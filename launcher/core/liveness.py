"""Which of a function's variables can still matter, by the liveness analysis that compilers make.

It errs only towards saving too much.
"""

import dis
from functools import cache
from types import CodeType

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NEVER_GO_ON = {"JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_STORES = {"STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL", "STORE_FAST_STORE_FAST"}
_ON_VARIABLES = {*dis.haslocal, *dis.hasfree, *map(dis.opmap.get, ("LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME"))}


@cache
def live_variables(code: CodeType, offset: int) -> frozenset[str]:
    """Those that some path from that instruction reads before it assigns them. It errs only towards too many."""
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    live: dict[int, frozenset[str]] = {each.offset: frozenset() for each in instructions}
    has_grown = True
    while has_grown:
        has_grown, following = False, frozenset[str]()
        for each in reversed(instructions):
            after = frozenset() if each.opname in _NEVER_GO_ON else following
            if each.opcode in _JUMPS:
                after |= live[each.argval]
            following = _before(each, after).union(
                *(live[handler.target] for handler in handlers if handler.start <= each.offset < handler.end)
            )
            has_grown |= following != live[each.offset]
            live[each.offset] = following
    return live[max(each for each in live if each <= offset)]


def _before(instruction: dis.Instruction, after: frozenset[str]) -> frozenset[str]:
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    if instruction.opname in _STORES:
        return after.difference(names)
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return (after | {names[1]}) - {names[0]}
    if instruction.opname == "LOAD_FAST_AND_CLEAR":  # a comprehension only sets the variable aside
        return after
    if isinstance(instruction.argval, CodeType):
        return after | _globals_read_by(instruction.argval)
    return after.union(names) if instruction.opcode in _ON_VARIABLES else after


def _globals_read_by(code: CodeType) -> set[str]:
    """By a function or comprehension that is defined there."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own | globals_of_functions_in(code)


@cache
def globals_of_functions_in(code: CodeType) -> frozenset[str]:
    return frozenset().union(*(_globals_read_by(each) for each in code.co_consts if isinstance(each, CodeType)))
