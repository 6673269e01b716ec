task: farl_audit_businessecon
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: businessecon
