"""The words of every finding: its chapter, its cause and its remedy.

The tests run each piece of code in backticks, as printed.
"""

CHAPTERS = {
    2: "02_adam_addcmul",
    3: "03_gradscaler_unscale",
    4: "04_no_inf_checks",
    5: "05_nan_auc",
    6: "06_adam_memory",
    7: "07_slow_sgd",
    8: "08_silent_failures",
    9: "09_lazy_is_not_dense",
    11: "11_trainers_and_processes",
}

CATALOGUE = {
    "sparse-refused": (
        2,
        "{optimizer} cannot apply a sparse gradient with these options: {error}",
        "Use an optimizer that takes both layouts: `optimizer = sw.AdamW(model.parameters())`, or sw's SGD, "
        "Adagrad, RMSprop or Adam. Or give the tables their own after `sparse, dense = "
        "sw.split_parameters(model)`, and join the two with `optimizer = sw.combine(*optimizers)`.",
    ),
    "dense-refused": (
        2,
        "{optimizer} was given a dense gradient: {error}",
        "Use `optimizer = sw.AdamW(model.parameters())` for the whole model, or give it only the tables, "
        "from `sparse, dense = sw.split_parameters(model)`.",
    ),
    "sparse-operation": (
        2,
        "torch cannot do this with a sparse gradient: {error}",
        "Work on the batch's rows, `gradient.coalesce().values()`. Where the other rows' zeros count too, as "
        "in a mean, use `gradient.to_dense()`, which takes the table's memory.",
    ),
    "sparse-backward": (
        2,
        "The backward pass cannot carry a sparse gradient to it, as when the table is computed from it, or "
        "is in 16 bits on a CPU and looked up twice: {error}",
        "Look up with `sw.rows(weight, ids)` or sw's layers, which avoid both. After adding a PEFT adapter, "
        "call `sw.sparsify(model)` again. Or leave the layer dense: `table.sparse = False`.",
    ),
    "sparse-unscale": (
        3,
        "The operator that unscales gradients has no sparse kernel: {error}",
        "Call `scaler.unscale_(optimizer)`, which passes the operator the gradient's values.",
    ),
    "shared-gradient": (
        3,
        "These gradients are one piece of memory, because the lookups were added together. They were then "
        "changed in place (unscaled, averaged or accumulated), so each also got the other's change.",
        "Give each table its own copy, with `optimizer = sw.AdamW(model.parameters())` or `optimizer = "
        "sw.combine(*optimizers)`.",
    ),
    "ignored-option": (
        3,
        "Group {group} of {optimizer} sets {options}, which {optimizer} keeps and never reads.",
        "Remove it, or use an optimizer that has it: `optimizer = sw.AdamW(model.parameters())` applies "
        "weight_decay to sparse tables.",
    ),
    "no-inf-checks": (
        4,
        "GradScaler stopped because no parameter of {optimizer} had a gradient: {error}",
        "The other findings say why the gradient is missing. Mend that, or have one optimizer for the "
        "GradScaler to check: `optimizer = sw.combine(*optimizers)`.",
    ),
    "empty-group": (
        4,
        "Group {group} of {optimizer} holds no parameter. Most often it was given a generator, such as "
        "model.parameters(), that had already been used up.",
        "Build the group from `list(model.parameters())`, or remove it.",
    ),
    "all-frozen": (
        4,
        "It has requires_grad=False, as does everything else in {optimizer}.",
        "Unfreeze it with `table.requires_grad_(True)` (from_pretrained freezes by default), or do not pass "
        "this optimizer to the GradScaler.",
    ),
    "no-gradient": (
        4,
        "An optimizer holds it, but no backward pass reached it: it is unused, detached, or read under "
        "no_grad.",
        "Make the loss depend on it, or say that it is not trained: `table.requires_grad_(False)`.",
    ),
    "no-backward": (
        4,
        "step() ran no backward pass.",
        "Pass a function that does all of one training step: zero_grad, forward, `loss.backward()` and the "
        "optimizer's step.",
    ),
    "gradient-cleared": (
        4,
        "The gradients of {optimizer} were cleared between backward and its step, so it trains nothing.",
        "Call `optimizer.zero_grad()` before backward, or after the step.",
    ),
    "split-overflow": (
        4,
        "An overflow made GradScaler skip {optimizer}, while {other} stepped on the same batch.",
        "Let one decision cover the model: `optimizer = sw.AdamW(model.parameters())` or `optimizer = "
        "sw.combine(*optimizers)`.",
    ),
    "unchecked-step": (
        5,
        "{optimizer}.step() is called directly on gradients of a scaled loss. Nothing skips the step when "
        "they overflow, so NaN is written into the weights.",
        "Call `scaler.step(optimizer)` for every optimizer, also after unscaling.",
    ),
    "log-sigmoid": (
        5,
        "The loss takes log(sigmoid(x)). The sigmoid rounds to 0 or 1 once |x| is large (about 17 in fp16), "
        "and the gradient becomes NaN.",
        "Use `torch.nn.functional.logsigmoid(x)`, or binary_cross_entropy_with_logits.",
    ),
    "nan-rows": (
        5,
        "It already holds NaN or inf, in {count} of {rows} rows: {first}.",
        "Go back to weights from before the damage, with `model.load_state_dict(checkpoint)`; the "
        "optimizer's state is probably spoilt too.",
    ),
    "nan-update": (
        5,
        "{optimizer} wrote NaN or inf into it, from {source}.",
        "Under fp16, call `scaler.step(optimizer)`. Otherwise find the first NaN under "
        "`torch.autograd.detect_anomaly()`, and lower the learning rate if the weights diverge.",
    ),
    "nan-scores": (
        5,
        "A metric was given scores that are not finite: {error}",
        "The NaN was made earlier, in training. Mend the other findings, and restart from clean weights: "
        "`model.load_state_dict(checkpoint)`.",
    ),
    "always-skipped": (
        5,
        "GradScaler skipped every step of {optimizer} in {calls} calls: the gradients overflow at any scale.",
        "Look for NaN or inf in the inputs, the weights and the loss. If it is float16 that overflows, use "
        "`torch.autocast(device, torch.bfloat16)`, which needs no scaling.",
    ),
    "out-of-memory": (
        6,
        "Memory ran out {where}: {error}",
        "Give big tables sparse gradients with `sw.sparsify(model)`, and smaller moments with `optimizer = "
        "sw.AdamW(model.parameters(), moments='touched')`. "
        "`sw.plan_memory(rows, width, ids_per_step=ids.numel())` compares the choices.",
    ),
    "mostly-zero-gradient": (
        6,
        "The step reads {used:,} of its {rows:,} rows, but gets a dense gradient, so time and memory follow "
        "the whole table.",
        "Read it with `sw.rows(table.weight, ids)`, or call `sw.sparsify(model)` for a lookup layer. Then "
        "use `optimizer = sw.AdamW(model.parameters())`.",
    ),
    "reads-a-copy": (
        6,
        "The forward pass reads a copy that was made once, by .to(), .double(), .clone() or deepcopy. The "
        "optimizer holds the original, so the copy never changes.",
        "Move, convert or copy first, and build the optimizer last: `optimizer = "
        "sw.AdamW(model.parameters())`, or one of torch's.",
    ),
    "missing-zero-grad": (
        7,
        "Its gradient is added to the one that the last step used. Old batches are applied again and again, "
        "and a sparse gradient grows without limit.",
        "Call `optimizer.zero_grad()` once a step, for every optimizer.",
    ),
    "momentum-grows": (
        7,
        "{optimizer} keeps its {key} as a sparse tensor, which gains each batch's rows: steps get ever "
        "slower.",
        "Use `optimizer = sw.SGD(model.parameters(), momentum=0.9)`, or no momentum for the table.",
    ),
    "gradient-grows": (
        7,
        "{parts} backward passes left {stored:,} stored rows in the gradient of a table that has {rows:,}.",
        "Call `sw.coalesce_grads_(model.parameters())` after each backward, or use `optimizer = "
        "sw.AdamW(model.parameters())`, which does so.",
    ),
    "ids-overwritten": (
        8,
        "Its gradient shares memory with the batch's ids, which were overwritten after backward. The wrong "
        "rows are updated.",
        "Look up `ids.clone()`, or have the ids copied for you, by `optimizer = "
        "sw.AdamW(model.parameters())` or `optimizer = sw.combine(*optimizers)`.",
    ),
    "updates-rounded-away": (
        8,
        "{share:.0%} of the numbers that had a gradient did not move: {optimizer}'s updates are too small "
        "for {dtype} to hold.",
        "Keep the table in float32, with `table.float()`. Or give sparse gradients to `optimizer = "
        "sw.AdamW(model.parameters())`, which rounds stochastically.",
    ),
    "fp16-moments": (
        8,
        "{optimizer} computes in float16, where eps and small squared gradients are 0, and dividing by them "
        "wrote NaN or inf into the weights.",
        "Keep it in float32, with `table.float()`. Or give sparse gradients to `optimizer = "
        "sw.AdamW(model.parameters())`, whose moments for them are float32.",
    ),
    "fp16-with-scaler": (
        8,
        "GradScaler refuses float16 parameters: {error}",
        "Keep the weights in float32 under autocast, with `model.float()`. Or train float16 tables with "
        "`optimizer = sw.AdamW(model.parameters())` and no GradScaler.",
    ),
    "dense-gradient": (
        8,
        "The table is meant to be sparse, but its gradient is dense because of {reason}. Each step costs the "
        "whole table, and SparseAdam refuses it.",
        "Index and penalise only the batch's rows, `sw.rows(table.weight, ids)`. For weight decay use "
        "`optimizer = sw.AdamW(model.parameters())`; torch's refuse it on sparse gradients. A tied output "
        "layer needs every row: `table.sparse = False`.",
    ),
    "not-in-optimizer": (
        8,
        "It requires a gradient, but no optimizer holds it, so it never trains.",
        "Build the optimizer after the model is complete: `optimizer = sw.AdamW(model.parameters())`, or one "
        "of torch's. If it replaced another table, sw's optimizers have `optimizer.resize(old, "
        "table.weight)`. If it is not meant to train: `table.requires_grad_(False)`.",
    ),
    "stale-parameter": (
        8,
        "{optimizer} holds this parameter of shape {shape}, which is not in the model and gets no "
        "gradient.{successor}",
        "Build the optimizer again. Or keep the rows' state in one of sw's: `optimizer.resize(old, "
        "table.weight)` after growing, `optimizer.resize(old, table.weight, keep=kept)` after pruning to the "
        "rows kept.",
    ),
    "outgrown-state": (
        8,
        "It has {rows:,} rows, but {optimizer}'s state is for {kept:,}. The step was not run.",
        "Build the optimizer again. Or keep the rows' state in one of sw's: `optimizer.resize(table.weight, "
        "table.weight)` after growing, `optimizer.resize(table.weight, table.weight, keep=kept)` after "
        "pruning to the rows kept.",
    ),
    "stepped-twice": (
        8,
        "One gradient is applied to it twice, the second time by {optimizer}.",
        "Give each parameter to one optimizer, once; `sparse, dense = sw.split_parameters(model)` divides "
        "them.",
    ),
    "never-steps": (
        8,
        "{optimizer} got gradients, but did not step in {calls} calls.",
        "Call `optimizer.step()`. If you accumulate over more calls than that, pass diagnose a larger "
        "max_calls.",
    ),
    "meta-parameter": (
        8,
        "{optimizer} holds it on the meta device, where it has no values. The step was not run.",
        "Fill the model first, as with `model.to_empty(device=device)` and a checkpoint. That replaces its "
        "parameters, so build the optimizer afterwards: `optimizer = sw.AdamW(model.parameters())`, or one "
        "of torch's.",
    ),
    "masked-rows-move": (
        8,
        "Rows whose gradient was set to zero still moved, by {optimizer}'s momentum or weight decay: {rows}.",
        "Use `optimizer = sw.AdamW(model.parameters())`, or another of sw's, and name the rows that train: "
        "`optimizer.train_rows(table.weight, kept)`.",
    ),
    "lazy-updates": (
        9,
        "{optimizer} moves only the rows in the batch. Under the dense optimizer, momentum and weight decay "
        "go on moving the others, so the two train different models.",
        "Nothing, if you tuned for this. For the dense result, use `optimizer = "
        "sw.AdamW(model.parameters())`, or sw's SGD or Adam, and call `optimizer.match_dense(model)`.",
    ),
    "match-dense-missing": (
        9,
        "The optimizer was loaded from a run with match_dense, and has not been given the model.",
        "Call `optimizer.match_dense(model)`.",
    ),
    "whole-read": (
        9,
        "Under match_dense, {where} uses the whole table on every step. The result is right, but each step "
        "costs a pass over its {rows:,} rows and a copy of {mb:,.1f} MB.",
        "Do that less often, or read just the rows that you need with `sw.rows(table.weight, ids)`.",
    ),
    "sparse-clipping": (
        11,
        "torch cannot clip a sparse gradient: {error}",
        "Use `sw.clip_grad_norm_(model.parameters(), 1.0)` or `sw.clip_grad_value_(model.parameters(), "
        "1.0)`, or `optimizer = sw.AdamW(model.parameters(), max_grad_norm=1.0)`, with your own bound.",
    ),
    "compiler-crash": (
        11,
        "The step runs eagerly, but torch.compile fails on the sparse gradient of torch's own lookup: "
        "{error}",
        "Use sw.Embedding or sw.EmbeddingBag, which compile: `model.table = "
        "sw.Embedding.from_pretrained(table.weight, freeze=False)`, with your layer's options.",
    ),
}
