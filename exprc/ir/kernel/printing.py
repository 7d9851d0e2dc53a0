"""A kernel as a formula, for messages and manifests."""

from exprc.ir.kernel.kernel import Kernel

MAX_LENGTH = 300  # of any part. Without a bound, shared values would double the text at each use

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "greater": ">", "equal": "=="}
REDUCTION_NAMES = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def formula(kernel: Kernel) -> str:
    """Arrays are x0, x1, …, scalars s0, s1, …, and indices and sizes i and n."""
    texts: dict[int, str] = {}
    for number in kernel.live:
        op, dtype, numbers, detail = kernel.body[number]
        operands = [texts[operand] for operand in numbers]
        match op:
            case "literal":
                text = detail
            case "scalar":
                text = f"s{detail}"
            case "size" | "position":
                text = "n" if op == "size" else "i"
            case "load":
                text = f"x{detail[0]}"
            case "after" | "require":
                text = operands[0]
            case "convert" | "narrow":
                text = operands[0] if kernel.body[numbers[0]].op == "scalar" else f"{detail or dtype}({operands[0]})"
            case "reduce":
                text = f"{REDUCTION_NAMES[detail]}({operands[0]})"
            case "peak" | "mass" | "weighted":
                text = f"softmax_{op}({', '.join(operands if op == 'weighted' else operands[:1])})"
            case "scan":
                text = f"{'reverse_' * detail[0]}cumsum({', '.join(map('{}={}'.format, detail[1], operands))})"
            case "product":
                text = f"({' @ '.join(operands)})"
            case _:
                text = f"({f' {_INFIX[op]} '.join(operands)})" if op in _INFIX else f"{op}({', '.join(operands)})"
        texts[number] = text if len(text) <= MAX_LENGTH else f"{text[: MAX_LENGTH // 3]} … {text[-MAX_LENGTH // 3 :]}"
    return "; ".join(f"x{store.buffer} = {texts[store.value]}" for store in kernel.stores)
