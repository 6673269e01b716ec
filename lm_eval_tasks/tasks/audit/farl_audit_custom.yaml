task: farl_audit_custom
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: custom
