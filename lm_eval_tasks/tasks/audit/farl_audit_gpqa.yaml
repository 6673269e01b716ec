task: farl_audit_gpqa
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: gpqa
