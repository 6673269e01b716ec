task: farl_audit_mathlogic
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: mathlogic
