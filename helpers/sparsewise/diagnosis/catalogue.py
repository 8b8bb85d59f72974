"""The words of every finding: its chapter, its cause and its remedy."""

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
        "Use sparsewise's SGD, Adagrad, RMSprop, Adam or AdamW, which take both layouts, or give the table "
        "an optimizer of its own and join the two with sparsewise.combine.",
    ),
    "dense-refused": (
        2,
        "{optimizer} was given a dense gradient: {error}",
        "Use sparsewise.Adam for the whole model, or divide it with sparsewise.split_parameters.",
    ),
    "sparse-unscale": (
        3,
        "The operator that unscales gradients has no sparse kernel: {error}",
        "Let torch.amp.GradScaler unscale; it passes the operator the gradient's values.",
    ),
    "shared-gradient": (
        3,
        "These gradients are one piece of memory, because the lookups were added together. They were then "
        "changed in place (unscaled, averaged or accumulated), so each also got the other's change.",
        "Use a sparsewise optimizer or sparsewise.combine, which give each table its own copy.",
    ),
    "ignored-option": (
        3,
        "Group {group} of {optimizer} sets {options}, which {optimizer} keeps and never reads.",
        "Remove it, or use an optimizer that has it; sparsewise.AdamW applies weight_decay to sparse tables.",
    ),
    "no-inf-checks": (
        4,
        "GradScaler stopped because no parameter of {optimizer} had a gradient: {error}",
        "The other findings say why the gradient is missing. Mend that, or leave this optimizer out.",
    ),
    "empty-group": (
        4,
        "Group {group} of {optimizer} holds no parameter. Most often it was given a generator, such as "
        "model.parameters(), that had already been used up.",
        "Build the group from a list, or remove it.",
    ),
    "all-frozen": (
        4,
        "It has requires_grad=False, as does everything else in {optimizer}.",
        "Unfreeze it (from_pretrained freezes by default), or do not pass this optimizer to the GradScaler.",
    ),
    "no-gradient": (
        4,
        "An optimizer holds it, but no backward pass reached it: it is unused, detached, or read under no_grad.",
        "Make the loss depend on it, or say that it is not trained with requires_grad_(False).",
    ),
    "no-backward": (
        4,
        "step() ran no backward pass.",
        "Pass a function that does all of one training step: zero_grad, forward, backward and optimizer.step.",
    ),
    "gradient-cleared": (
        4,
        "The gradients of {optimizer} were cleared between backward and its step, so it trains nothing.",
        "Call zero_grad before backward, or after the step.",
    ),
    "split-overflow": (
        4,
        "An overflow made GradScaler skip {optimizer}, while {other} stepped on the same batch.",
        "Use one sparsewise optimizer, or sparsewise.combine, so that one decision covers the model.",
    ),
    "unchecked-step": (
        5,
        "{optimizer}.step() is called directly on gradients of a scaled loss. Nothing skips the step when "
        "they overflow, so NaN is written into the weights.",
        "Call scaler.step(optimizer) for every optimizer, also after scaler.unscale_(optimizer).",
    ),
    "log-sigmoid": (
        5,
        "The loss takes log(sigmoid(x)). The sigmoid rounds to 0 or 1 once |x| is large (about 17 in fp16), "
        "and the gradient becomes NaN.",
        "Use torch.nn.functional.logsigmoid, or binary_cross_entropy_with_logits.",
    ),
    "nan-rows": (
        5,
        "It already holds NaN or inf, in {count} of {rows} rows: {first}.",
        "Go back to a checkpoint from before the damage; the optimizer's state is probably spoilt too.",
    ),
    "nan-update": (
        5,
        "{optimizer} wrote NaN or inf into it, from {source}.",
        "Under fp16, step through a GradScaler. Otherwise find the first NaN with "
        "torch.autograd.detect_anomaly(), and lower the learning rate if the weights diverge.",
    ),
    "nan-scores": (
        5,
        "A metric was given scores that are not finite: {error}",
        "The NaN was made earlier, in training. Mend the other findings, and restart from clean weights.",
    ),
    "always-skipped": (
        5,
        "GradScaler skipped every step of {optimizer} in {calls} calls: the gradients overflow at any scale.",
        "Look for NaN or inf in the inputs, the weights and the loss; or use bf16, which needs no scaling.",
    ),
    "out-of-memory": (
        6,
        "Memory ran out {where}: {error}",
        "Give big tables sparse gradients, and choose moments='touched' or 'rowwise' with "
        "sparsewise.plan_memory.",
    ),
    "mostly-zero-gradient": (
        6,
        "The step reads {used:,} of its {rows:,} rows, but gets a dense gradient, so time and memory follow "
        "the whole table.",
        "Read it with sparsewise.rows(parameter, index), or set sparse=True, and use a sparsewise optimizer.",
    ),
    "reads-a-copy": (
        6,
        "The forward pass reads a copy that was made once, by .to(), .double(), .clone() or deepcopy. The "
        "optimizer holds the original, so the copy never changes.",
        "Move, convert or copy first, then make the Parameter, then build the optimizer.",
    ),
    "missing-zero-grad": (
        7,
        "Its gradient is added to the one that the last step used. Old batches are applied again and again, "
        "and a sparse gradient grows without limit.",
        "Call optimizer.zero_grad() once a step, for every optimizer.",
    ),
    "momentum-grows": (
        7,
        "{optimizer} keeps its {key} as a sparse tensor, which gains each batch's rows: steps get ever slower.",
        "Use sparsewise.SGD, or momentum=0 for the table.",
    ),
    "gradient-grows": (
        7,
        "{parts} backward passes left {stored:,} stored rows in the gradient of a table that has {rows:,}.",
        "Call sparsewise.coalesce_grads_ after each backward, or use a sparsewise optimizer, which does so.",
    ),
    "ids-overwritten": (
        8,
        "Its gradient shares memory with the batch's ids, which were overwritten after backward. The wrong "
        "rows are updated.",
        "Look up ids.clone(), or use a sparsewise optimizer or sparsewise.combine, which copy the ids.",
    ),
    "updates-rounded-away": (
        8,
        "{share:.0%} of the numbers that had a gradient did not move: {optimizer}'s updates are too small for "
        "{dtype} to hold.",
        "Keep the table in float32, or give a sparsewise optimizer sparse gradients, which it rounds "
        "stochastically.",
    ),
    "fp16-moments": (
        8,
        "{optimizer} computes in float16, where eps and small squared gradients are 0, and dividing by them "
        "wrote NaN or inf into the weights.",
        "Keep it in float32, or give a sparsewise optimizer sparse gradients, which get float32 moments.",
    ),
    "fp16-with-scaler": (
        8,
        "GradScaler refuses float16 parameters: {error}",
        "Keep the weights in float32 under autocast, or train float16 tables with a sparsewise optimizer and "
        "no GradScaler.",
    ),
    "dense-gradient": (
        8,
        "The table is meant to be sparse, but its gradient is dense because of {reason}. Each step costs the "
        "whole table, and SparseAdam refuses it.",
        "Index with sparsewise.rows, and penalise only the looked-up rows or use weight_decay. A tied output "
        "layer needs every row: set sparse=False.",
    ),
    "not-in-optimizer": (
        8,
        "It requires a gradient, but no optimizer holds it, so it never trains.",
        "Build the optimizer after the model is complete. If it replaced a smaller table, call a sparsewise "
        "optimizer's resize(old, new). If it is not meant to train, call requires_grad_(False).",
    ),
    "stale-parameter": (
        8,
        "{optimizer} holds this parameter of shape {shape}, which is not in the model and gets no gradient."
        "{successor}",
        "Build the optimizer again, or keep the old rows' state with a sparsewise optimizer's resize(old, new).",
    ),
    "outgrown-state": (
        8,
        "It has {rows:,} rows, but {optimizer}'s state is for {kept:,}. The step was not run.",
        "Build the optimizer again, or call a sparsewise optimizer's resize(table, table).",
    ),
    "stepped-twice": (
        8,
        "One gradient is applied to it twice, the second time by {optimizer}.",
        "Give each parameter to one optimizer, once; sparsewise.split_parameters divides them.",
    ),
    "never-steps": (
        8,
        "{optimizer} got gradients, but did not step in {calls} calls.",
        "Call its step(). If you accumulate over more calls than that, pass diagnose a larger max_calls.",
    ),
    "lazy-updates": (
        9,
        "{optimizer} moves only the rows in the batch. Under the dense optimizer, momentum and weight decay "
        "go on moving the others, so the two train different models.",
        "Nothing, if you tuned for this. For the dense result, use sparsewise's SGD, Adam or AdamW and call "
        "optimizer.match_dense(model).",
    ),
    "match-dense-missing": (
        9,
        "The optimizer was loaded from a run with match_dense, and has not been given the model.",
        "Call optimizer.match_dense(model).",
    ),
    "sparse-clipping": (
        11,
        "torch cannot clip a sparse gradient: {error}",
        "Use sparsewise.clip_grad_norm_ or clip_grad_value_, or a sparsewise optimizer's max_grad_norm.",
    ),
}
