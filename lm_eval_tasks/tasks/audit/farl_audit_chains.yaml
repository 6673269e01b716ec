task: farl_audit_chains
class: !function lm_eval_tasks.task.FarlTask
measure: audit
question_set: chains
