task: farl_audit_scieng
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: scieng
