task: farl_audit_lifesci
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: lifesci
