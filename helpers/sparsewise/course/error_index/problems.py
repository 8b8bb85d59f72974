"""The one list of errors. After a change, or a new chapter: python -m sparsewise.course.error_index"""

import re
from dataclasses import dataclass

SILENT = "No error: "


@dataclass(frozen=True)
class Problem:
    """`lines` are its wordings, today's on CUDA first, with … for what varies. Or one begins with `SILENT`.

    `pattern` finds it in a paste, in Python and in JavaScript. It ignores case, and should have a dot for a
    quote, since forums curl them. By default it is the lines themselves, less the error's type.
    """

    chapters: tuple[str, ...]
    lines: list[str]
    cause: str
    remedy: str
    pattern: str = ""

    @property
    def regex(self) -> str:
        messages = (line.partition(": ")[2] for line in self.lines)
        return self.pattern or "|".join(
            r"\W+".join(re.findall(r"\w+", m.partition("…")[0])) for m in messages
        )

    @property
    def advice(self) -> str:
        return f"{self.cause} {self.remedy}"


def _no_kernel(operator: str, backends: str = "CUDA CPU", kind: str = "NotImplementedError") -> list[str]:
    return [
        f"{kind}: Could not run 'aten::{operator}' with arguments from the 'Sparse{backend}' backend."
        for backend in backends.split()
    ]


_ANY_OPTIMIZER = "Any sparsewise optimizer prevents it."

PROBLEMS = [
    Problem(
        ("01_sparse_gradients",),
        ["RuntimeError: Cannot get values on an uncoalesced tensor, please call .coalesce() first"],
        "A sparse gradient may store an id twice.",
        "Write `grad.coalesce().values()`.",
        "on an uncoalesced tensor",
    ),
    Problem(
        ("02_adam_addcmul",),
        [
            "RuntimeError: Adam does not support sparse gradients, please consider SparseAdam instead",
            "RuntimeError: AdamW does not support sparse gradients",
            "RuntimeError: RMSprop does not support sparse gradients",
        ],
        "The optimizer's update is dense, whatever the gradient.",
        "Use `sw.Adam`, `sw.AdamW` or `sw.RMSprop`.",
        "does not support sparse gradients",
    ),
    Problem(
        ("02_adam_addcmul", "06_adam_memory"),
        ["RuntimeError: SparseAdam does not support dense gradients, please consider Adam instead"],
        "SparseAdam was given a dense layer, or a table that is read with a slice.",
        "Use `sw.Adam`, and `sw.rows` for the slice.",
        "does not support dense gradients",
    ),
    Problem(
        ("02_adam_addcmul",),
        [*_no_kernel("addcmul_"), "AttributeError: torch.cuda.sparse.FloatTensor has no attribute addcmul_"],
        "Adam's second moment has no sparse kernel.",
        "Use `sw.Adam`.",
        r"addcmul\S* with arguments from the .Sparse|sparse.{0,40} has no attribute .?addcmul",
    ),
    Problem(
        ("02_adam_addcmul",),
        [
            "RuntimeError: weight_decay option is not compatible with sparse gradients",
            "RuntimeError: add(sparse, dense) is not supported. Use add(dense, sparse) instead.",
        ],
        "The weight decay of torch's Adagrad and SGD acts on every row.",
        "Use `sw.Adagrad` or `sw.SGD`.",
    ),
    Problem(
        ("03_gradscaler_unscale",),
        [
            *_no_kernel("_amp_foreach_non_finite_check_and_unscale_"),
            *_no_kernel("_amp_non_finite_check_and_unscale_", "CUDA", "RuntimeError"),
        ],
        "An old GradScaler passes the sparse gradient to a dense kernel.",
        "Upgrade torch.",
        r"non_finite_check_and_unscale\S* with arguments from the .Sparse",
    ),
    Problem(
        ("03_gradscaler_unscale",),
        [SILENT + "summed tables barely learn under GradScaler"],
        "They share one gradient buffer, which is unscaled once for each.",
        _ANY_OPTIMIZER,
    ),
    Problem(
        ("04_no_inf_checks",),
        [
            "AssertionError: No inf checks were recorded for this optimizer.",
            "AssertionError: No inf checks were recorded prior to update.",
        ],
        "None of its parameters has a gradient: a group is empty, or a table is replaced, frozen, unused or "
        "detached.",
        "Put lists in parameter groups, and use one `sw.Adam`.",
        "No inf checks were recorded",
    ),
    Problem(
        ("05_nan_auc",),
        [
            "ValueError: Input contains NaN.",
            "ValueError: Input contains NaN, infinity or a value too large for dtype('float32').",
        ],
        "In fp16 training, a bare `optimizer.step()` applied an overflow, or the loss has `log(sigmoid(x))`.",
        "Write `scaler.step(optimizer)` and `F.logsigmoid`.",
        r"Input (\w+ )?contains (NaN|infinity)",
    ),
    Problem(
        ("06_adam_memory",),
        [
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate …",
            "RuntimeError: CUDA out of memory. Tried to allocate …",
            "RuntimeError: … DefaultCPUAllocator: can't allocate memory: you tried to allocate …",
        ],
        "In its first step, Adam allocates two moments that are each as big as the table.",
        'Use `sw.Adam` with `moments="touched"` or `"rowwise"`.',
        "out of memory|can.t allocate memory|not enough memory",
    ),
    Problem(
        ("07_slow_sgd",),
        [SILENT + "sparse SGD gets slower with every step"],
        "The gradient or the momentum buffer keeps each step's rows.",
        "Call `zero_grad()`, and use `sw.SGD` for momentum.",
    ),
    Problem(
        ("08_silent_failures",),
        [SILENT + "a table never trains"],
        "It may have been replaced after the optimizer was built. `sw.diagnose` tells.",
        "Call `optimizer.resize(old, new)`.",
    ),
    Problem(
        ("08_silent_failures",),
        [SILENT + "the wrong rows move"],
        "The id tensor was refilled between `backward` and the step.",
        "Pass `ids.clone()`, or use any sparsewise optimizer.",
    ),
    Problem(
        ("08_silent_failures",),
        [SILENT + "a bf16 table does not move, or an fp16 one turns NaN"],
        "The update, or Adam's denominator, rounds to zero.",
        _ANY_OPTIMIZER,
    ),
    Problem(
        ("09_lazy_is_not_dense",),
        [SILENT + "SparseAdam's results differ from Adam's"],
        "Momentum and weight decay skip the rows outside the batch.",
        "Use `sw.Adam` and call `optimizer.match_dense(model)`.",
    ),
    Problem(
        ("11_trainers_and_processes",),
        [
            *_no_kernel("linalg_vector_norm"),
            *_no_kernel("_foreach_norm.Scalar"),
            *_no_kernel("clamp_", "CUDA"),
        ],
        "Your loop, Lightning, Accelerate or transformers clips the gradients, or logs their norm.",
        "Use `sw.clip_grad_norm_`, `sw.clip_grad_value_`, or the trainers in `sparsewise.integrations`.",
        r"aten::(linalg_vector_norm|(_foreach_)?(norm|clamp))\S* with arguments from the .Sparse",
    ),
    Problem(
        ("11_trainers_and_processes",),
        [
            "RuntimeError: Expected sparse gradient to be defined.",
            "RuntimeError: Expected variable to have sparse gradient.",
            "NotImplementedError: Cannot access storage of SparseTensorImpl",
        ],
        "Under DDP, a table is unused on one rank, tied to a dense layer, or a bare parameter.",
        "Use `sw.distributed.wrap`.",
    ),
    Problem(
        ("11_trainers_and_processes",),
        [
            "RuntimeError: NCCL does not support all_reduce with sparse tensors.",
            "RuntimeError: Tensors must be CUDA and dense",
        ],
        "DDP cannot average a sparse gradient over NCCL.",
        "Use `sw.distributed.wrap`.",
    ),
    Problem(
        ("11_trainers_and_processes",),
        [SILENT + "summed tables get too small a gradient under DDP"],
        "They share one gradient buffer, which is divided once for each.",
        "Use `sw.distributed.wrap`.",
    ),
    Problem(
        ("11_trainers_and_processes",),
        ["RuntimeError: … Connection reset by peer", "RuntimeError: … Connection closed by peer"],
        "Another rank has died.",
        "Find the cause in its log, and resume from a checkpoint.",
        "Connection (reset|closed) by peer|gloo.transport",
    ),
]
