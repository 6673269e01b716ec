task: farl_tpsr_arc_challenge
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: arc_challenge
