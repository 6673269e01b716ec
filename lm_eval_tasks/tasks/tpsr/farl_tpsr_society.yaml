task: farl_tpsr_society
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: society
