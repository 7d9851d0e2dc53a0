"""This module prints a kernel as a one-line formula, for error messages and for the manifest of a registry."""

from exprc.ir.kernel.kernel import Instruction, Kernel

# Any longer subexpression is abbreviated. Without a bound, a value that is used twice would double the text each time.
MAX_LENGTH = 300

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "greater": ">", "equal": "=="}
REDUCTION_NAMES = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def formula(kernel: Kernel) -> str:
    """Return what the kernel stores. Arrays are x0, x1, …, scalars s0, …, carries c0, …, an index i and a size n."""
    texts: dict[int, str] = {}
    for number in kernel.live:
        instruction = kernel.body[number]
        text = _instruction_text(kernel, instruction, [texts[operand] for operand in instruction.operands])
        texts[number] = text if len(text) <= MAX_LENGTH else f"{text[: MAX_LENGTH // 3]} … {text[-MAX_LENGTH // 3 :]}"
    stores = [f"x{store.buffer} = {texts[store.value]}" for store in kernel.stores]
    starts = {carry: texts[kernel.body[carry].operands[0]] for carry, _ in kernel.carries}
    carries = [f"{texts[carry]} = {starts[carry]}, then {texts[update]}" for carry, update in kernel.carries]
    return "; ".join([*stores, *carries])


def _instruction_text(kernel: Kernel, instruction: Instruction, operands: list[str]) -> str:
    op, dtype, operand_numbers, detail = instruction
    match op:
        case "literal":
            return str(detail)
        case "scalar":
            return f"s{detail}"
        case "carry":
            return f"c{detail}"
        case "size":
            return "n"
        case "position":
            return "i"
        case "load":
            return f"x{detail[0]}"
        case "after" | "require":
            return operands[0]
        case "convert" | "narrow":
            is_of_scalar = kernel.body[operand_numbers[0]].op == "scalar"
            return operands[0] if is_of_scalar else f"{detail or dtype}({operands[0]})"
        case "reduce":
            return f"{REDUCTION_NAMES[detail]}({operands[0]})"
        case "peak" | "mass":
            return f"softmax_{op}({operands[0]})"
        case "weighted":
            return f"softmax_weighted({', '.join(operands)})"
        case "scan":
            reverse, roles = detail
            arguments = ", ".join(f"{role}={operand}" for role, operand in zip(roles, operands, strict=True))
            return f"{'reverse_cumsum' if reverse else 'cumsum'}({arguments})"
        case "product":
            return f"({' @ '.join(operands)})"
    if op in _INFIX:
        return f"({operands[0]} {_INFIX[op]} {operands[1]})"
    return f"{op}({', '.join(operands)})"
