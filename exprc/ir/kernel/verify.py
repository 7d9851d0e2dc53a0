"""This module checks the rules that code generators rely on, so that a bug in a pass gives no wrong number."""

from exprc.errors import InternalError
from exprc.ir.graph.dtypes import BOOL
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import Form, Kernel

_PRODUCT_COUNTS = {Form.MATMUL: (1,), Form.ATTENTION: (0, 1, 2)}


def verify(kernel: Kernel) -> None:
    """Raise an `InternalError` that names the first rule that the kernel breaks, if it breaks any."""

    def check(condition: bool, rule: str) -> None:
        if not condition:
            raise InternalError("bad-kernel", f"kernel {kernel.key} breaks a rule: {rule}.")

    for number, (op, dtype, operands, _) in enumerate(kernel.body):
        check(all(operand < number for operand in operands), "operands come first")
        check(dtype.arithmetic is dtype, "values have arithmetic types")
        if op in OPS:
            values = operands[1:] if op == "where" else operands
            dtypes = {kernel.body[value].dtype for value in values}
            check(len(dtypes) == 1, "an op's operands have one dtype")
            check(dtype is (BOOL if op in COMPARISONS else dtypes.pop()), "an op keeps its operands' dtype")

    form, ops = kernel.form, [kernel.body[number].op for number in kernel.live]
    check("reduce" not in ops or form in (Form.REDUCE, Form.RECURRENCE), "only two forms have reduce instructions")
    check(bool(kernel.carries) == (form is Form.RECURRENCE), "the recurrence form has carries, and no other does")
    check(ops.count("carry") == len(kernel.carries), "every carry has a next value")
    check(
        ops.count("product") in _PRODUCT_COUNTS.get(form, (0,)),
        "the matmul form has one product, and the attention form at most two",
    )
    check(("mass" in ops) == (form is Form.ATTENTION), "the attention form has a mass, and no other does")
    accumulated_dtypes = {kernel.body[number].dtype for sweep in kernel.sweeps for number in sweep}
    check(form is not Form.ATTENTION or len(accumulated_dtypes) == 1, "the attention form has one dtype")
    check(ops.count("scan") == (1 if form is Form.SCAN else 0), "the scan form has one scan, and no other has any")

    for store in kernel.stores:
        value_dtype = kernel.body[store.value].dtype
        check(value_dtype is kernel.buffers[store.buffer].arithmetic, "a store has its buffer's dtype")
        may_store_swept_values = form is Form.SCATTER or kernel.swept[store.address]
        uses_swept_values = not kernel.swept_values.isdisjoint(store.operands)
        check(may_store_swept_values or not uses_swept_values, "a swept value has a swept store")
