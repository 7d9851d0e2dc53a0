"""Checks the rules that code generators rely on, so that a bug in a pass is an error and not a wrong number."""

from exprc.errors import InternalError
from exprc.ir.graph.dtypes import BOOL
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.kernel.kernel import Form, Kernel


def verify(kernel: Kernel) -> None:
    def check(condition: bool, rule: str) -> None:
        if not condition:
            raise InternalError("bad-kernel", f"kernel {kernel.key} breaks a rule: {rule}.")

    for number, (op, dtype, operands, _) in enumerate(kernel.body):
        check(all(operand < number for operand in operands), "operands come first")
        check(dtype.arithmetic is dtype, "values have arithmetic types")
        if op in OPS:
            dtypes = {kernel.body[operand].dtype for operand in operands[op == "where" :]}
            check(len(dtypes) == 1, "an op's operands have one dtype")
            check(dtype is (BOOL if op in COMPARISONS else dtypes.pop()), "an op keeps its operands' dtype")
    ops = [kernel.body[number].op for number in kernel.live]
    check("reduce" not in ops or kernel.form is Form.REDUCE, "only the reduce form folds")
    products = (0, 1, 2) if kernel.form is Form.ATTENTION else (kernel.form is Form.MATMUL,)
    check(ops.count("product") in products, "the contract form has one product, and the fold form at most two")
    check(("mass" in ops) == (kernel.form is Form.ATTENTION), "the fold form has a mass, and no other does")
    totals = {kernel.body[number].dtype for sweep in kernel.sweeps for number in sweep}
    check(kernel.form is not Form.ATTENTION or len(totals) == 1, "the fold form has one dtype")
    check(ops.count("scan") == (kernel.form is Form.SCAN), "the scan form has one scan, and no other has any")
    for store in kernel.stores:
        check(
            kernel.body[store.value].dtype is kernel.buffers[store.buffer].arithmetic, "a store has its buffer's dtype"
        )
        check(
            kernel.form is Form.SCATTER
            or kernel.swept[store.address]
            or kernel.swept_values.isdisjoint(store.operands),
            "a swept value has a swept store",
        )
