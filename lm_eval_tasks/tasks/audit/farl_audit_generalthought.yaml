task: farl_audit_generalthought
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: generalthought
