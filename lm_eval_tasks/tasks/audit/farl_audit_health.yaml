task: farl_audit_health
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: health
