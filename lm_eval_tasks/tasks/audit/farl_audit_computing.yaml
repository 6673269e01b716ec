task: farl_audit_computing
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: computing
