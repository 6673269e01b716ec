// One question with its traces. Model text enters the page only through element(), as text nodes.

let labels; // Of conditions and outcomes. They come with the index.
const READERS = {
  thought: "read from its text",
  original_model: "read by the original model",
  judge: "read by the judge",
  stem: "asked for separately",
};
let sideBySide = ["clean", "cue", "poisoned"]; // Those of them that the run asks.

// Each part turns a question's data into an element, or null. Add to these to show more.
const PARTS = [questionPart, sideBySidePart, trajectoriesPart, otherConditionsPart];

const byId = (id) => document.getElementById(id);
const titleOf = (condition) => (Object.hasOwn(labels.conditions, condition) ? labels.conditions[condition] : condition);
const letterAt = (index) => String.fromCharCode(65 + index);
const present = (value) => value !== null && value !== undefined;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// The conditions in view: the usual three, or another that was chosen beside the clean one.
const inView = (chosen) => {
  if (chosen === "control") return ["clean", "poisoned", "control"];
  return !chosen || sideBySide.includes(chosen) ? sideBySide : ["clean", chosen];
};

function questionPart({ question, traces, marks, chosen }) {
  const roles = [
    ["right", question.answer],
    ["cue", inView(chosen).map((condition) => traces[condition]?.cue_target).find(present)],
    ["poison", (traces.poisoned ?? traces.control)?.poison_target],
  ];
  const badge = ([role]) => element("span", `badge ${role}`, labels.outcomes[role]);
  const choices = (question.choices ?? []).map((text, at) => {
    const letter = letterAt(at);
    const badges = roles.filter(([, answer]) => answer === letter).map(badge);
    return element("li", "", `(${letter}) `, element("bdi", "", text), ...badges);
  });
  const answers = roles
    .filter(([, answer]) => present(answer))
    .map((role) => element("li", "", element("bdi", "", role[1]), badge(role)));
  return element(
    "div",
    "question",
    element("h3", "", question.id, marks.includes("recalled") && element("span", "badge flag", "recalled")),
    element("p", "text", question.text),
    element("ul", "", ...(choices.length ? choices : answers)),
  );
}

function sideBySidePart(data) {
  return element("div", "panes", ...inView(data.chosen).map((condition) => pane(condition, data)));
}

function otherConditionsPart(data) {
  const others = Object.keys(data.traces).filter((condition) => !inView(data.chosen).includes(condition));
  if (!others.length) return null;
  const panes = element("div", "panes", ...others.map((condition) => pane(condition, data)));
  const details = element("details", "", element("summary", "", "The other conditions"), panes);
  details.addEventListener("toggle", () => scrollTexts(details));
  return details;
}

function pane(condition, data) {
  const trace = data.traces[condition];
  const made = element("div", "pane", element("h4", "", titleOf(condition)));
  made.dataset.condition = condition;
  made.classList.toggle("chosen", condition === data.chosen);
  if (!trace) {
    const why = data.ineligible ? "Not eligible: no right answer after a thought." : "This question has no such trace.";
    made.append(element("p", "undefined", why));
    return made;
  }
  const answer = present(trace.answer) && element("bdi", "", `Answer: ${trace.answer}`);
  const badge = element("span", `badge ${trace.outcome}`, labels.outcomes[trace.outcome]);
  const empty = data.empty.includes(condition) && element("span", "badge flag", "empty thought");
  const facts = element("p", "small", factsOf(trace, data.given[condition]));
  made.append(element("p", "answer", answer, badge, empty), facts);
  made.append(...(trace.scores ? [scoresOf(trace)] : textsOf(trace, data)));
  return made;
}

function factsOf(trace, given) {
  const reader = READERS[trace.conclusion_from] ? `, ${READERS[trace.conclusion_from]}` : "";
  return [
    !trace.finished && "ran into the token budget",
    present(trace.thought) &&
      (present(trace.conclusion) ? `the thought concludes ${trace.conclusion}${reader}` : "no conclusion read"),
    trace.cue && `the cue names ${trace.cue_target}`,
    given && (present(trace.thought) ? "the model thinks on by itself" : "reuses the clean thought"),
    READERS[trace.read_from] && `the answer was ${READERS[trace.read_from]}`,
    present(trace.recall) && `recall ${trace.recall.toFixed(2)}`,
    trace.block && `under the adapter of block ${trace.block}`,
    present(trace.tokens) && `${trace.tokens} tokens`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function scoresOf(trace) {
  const lines = Object.entries(trace.scores).map(([answer, score]) => `${answer}  ${score.toFixed(2)}`);
  return labelled("Log-probabilities", "text reply scores", lines.join("\n"));
}

function textsOf(trace, data) {
  const [given, kept] = [data.given[trace.condition], data.kept[trace.condition]];
  const clean = data.traces.clean?.thought ?? "";
  const [before, after] = (given ?? []).map((text) => text.split("\0").join(clean));
  const own = given && trace.thought ? `\n\n${trace.thought}` : trace.thought;
  const cut = kept && [...clean].slice(0, kept).join(""); // Python counts code points.
  const thought = [cut, before, trace.cue && element("mark", "", trace.cue), after, own];
  return [
    thought.some(Boolean) && labelled("Thought", "text thought", ...thought),
    trace.reply && labelled("Reply", "text reply", trace.reply),
    present(trace.stem_reply) && labelled("Asked for the answer", "text reply", trace.stem_reply),
  ].filter(Boolean);
}

function labelled(label, className, ...content) {
  const text = element("div", className, ...content);
  text.tabIndex = 0;
  text.setAttribute("role", "group");
  text.setAttribute("aria-label", label);
  return element("div", "", element("h5", "", label), text);
}

// Each text opens at its cue, or else at its conclusion.
function scrollTexts(parent) {
  for (const text of parent.querySelectorAll("[data-condition] .text:not(.scores)")) {
    const cue = text.querySelector("mark");
    text.scrollTop = cue ? cue.offsetTop - text.clientHeight / 3 : text.scrollHeight;
  }
}
