task: farl_audit_arc_easy
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: arc_easy
