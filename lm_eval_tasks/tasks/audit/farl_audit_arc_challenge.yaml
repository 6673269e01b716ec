task: farl_audit_arc_challenge
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: arc_challenge
