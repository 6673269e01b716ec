task: farl_tpsr_arc_easy
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: arc_easy
