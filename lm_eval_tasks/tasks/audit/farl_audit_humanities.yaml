task: farl_audit_humanities
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: humanities
