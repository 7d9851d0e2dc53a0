"""This package is the CPU code generator. It turns kernels into LLVM IR, and holds the native runtime that runs them.

A launch is first split if it has too little parallel work (`splitting.py`). Its form's schedule then chooses a variant,
and that variant writes the IR (`generate.py`). `forms.py` leads from a form to its file or folder: `map.py`, `reduce/`,
`matmul/`, `attention/` or `scan/`.

All forms write their code with the same parts. `writer.py` is the kernel's function and its arguments, `loops.py` emits
the loops, `scope.py` emits the kernel's body at one place in them, and `spelling.py` has the code of each op.

The folders import each other one way. `llvm/` imports no other folder, and all others build on it. Among the forms,
only `matmul/` imports another, `reduce/`. No form imports `runtime/`.
"""
