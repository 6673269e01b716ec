task: farl_audit_society
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: society
