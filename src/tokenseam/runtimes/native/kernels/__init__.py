"""The kernels, written as Python functions that emit LLVM IR. They know no model.

A vector lane is an output, and each output adds its products in one fixed order. A row's result therefore does not
depend on the rows beside it, on the thread that runs it or on the vector width. To keep that true, no kernel uses
fast-math or the C library, and every sum across lanes is over `LANES` of them, whatever the registers hold.
"""
