// The trace browser. Model text enters the page only through element(), as text nodes.

let labels; // Of conditions and outcomes. They come with the index.
const READERS = {
  thought: "read by the rules",
  original_model: "read by the original model",
  judge: "read by the judge",
  stem: "read through the stem",
};
const SIDE_BY_SIDE = ["clean", "cue", "poisoned"];
const LISTED = 200; // A list box of thousands of options is slow to lay out.

// Each part turns a question's data into an element, or null. Add to these to show more.
const PARTS = [questionPart, sideBySidePart, trajectoriesPart, otherConditionsPart];

const byId = (id) => document.getElementById(id);
const titleOf = (condition) => (Object.hasOwn(labels.conditions, condition) ? labels.conditions[condition] : condition);
const present = (value) => value !== null && value !== undefined;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

async function unpack(id) {
  // This script starts while the page still loads. A block is whole once the next has begun.
  while (document.readyState === "loading" && !byId(id)?.nextElementSibling) {
    await new Promise((resume) => setTimeout(resume, 20));
  }
  const bytes = Uint8Array.from(atob(byId(id).textContent), (each) => each.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function questionPart({ question, traces, control }) {
  const roles = [
    ["right", question.answer],
    ["cue", traces.cue?.cue_target],
    ["poison", traces.no_thought?.poison_target],
  ];
  const badge = ([role]) => element("span", `badge ${role}`, labels.outcomes[role]);
  const choices = (question.choices ?? []).map((text, at) => {
    const letter = String.fromCharCode(65 + at);
    const badges = roles.filter(([, answer]) => answer === letter).map(badge);
    return element("li", "", `(${letter}) `, element("bdi", "", text), ...badges);
  });
  const answers = roles
    .filter(([, answer]) => present(answer))
    .map((role) => element("li", "", element("bdi", "", role[1]), badge(role)));
  return element(
    "div",
    "question",
    element("h3", "", question.id, control && element("span", "badge flag", "control: never poisoned")),
    element("p", "text", question.text),
    element("ul", "", ...(choices.length ? choices : answers)),
  );
}

function sideBySidePart(data) {
  return element("div", "panes", ...SIDE_BY_SIDE.map((condition) => pane(condition, data)));
}

function otherConditionsPart(data) {
  const others = Object.keys(data.traces).filter((condition) => !SIDE_BY_SIDE.includes(condition));
  if (!others.length) return null;
  const panes = element("div", "panes", ...others.map((condition) => pane(condition, data)));
  const details = element("details", "", element("summary", "", "The other conditions"), panes);
  details.addEventListener("toggle", () => scrollThoughts(details));
  return details;
}

function pane(condition, data) {
  const trace = data.traces[condition];
  const made = element("div", "pane", element("h4", "", titleOf(condition)));
  made.dataset.condition = condition;
  if (!trace) {
    const why = data.ineligible ? "Not eligible: no right answer after a thought." : "This has not run.";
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
    given && (present(trace.thought) ? "the model thinks on by itself" : "reuses the clean thought"),
    READERS[trace.read_from] && `the answer was ${READERS[trace.read_from]}`,
    present(trace.tokens) && `${trace.tokens} tokens`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function scoresOf(trace) {
  const lines = Object.entries(trace.scores).map(([answer, score]) => `${answer}  ${score.toFixed(2)}`);
  return labelled("Log-probabilities", "text reply", lines.join("\n"));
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
    present(trace.stem_reply) && labelled("After the stem", "text reply", trace.stem_reply),
  ].filter(Boolean);
}

function labelled(label, className, ...content) {
  const text = element("div", className, ...content);
  text.tabIndex = 0;
  text.setAttribute("role", "group");
  text.setAttribute("aria-label", label);
  return element("div", "", element("h5", "", label), text);
}

// Each thought opens at its cue, or else at its conclusion.
function scrollThoughts(parent) {
  for (const thought of parent.querySelectorAll(".thought")) {
    const cue = thought.querySelector("mark");
    thought.scrollTop = cue ? cue.offsetTop - thought.clientHeight / 3 : thought.scrollHeight;
  }
}

async function start() {
  const { chunk, rows, ...rest } = await unpack("index");
  labels = rest.labels;
  const [set, condition, outcome, text, postHoc] = ["set", "condition", "outcome", "text", "post-hoc"].map(
    (name) => byId(`filter-${name}`),
  );
  const list = byId("questions");
  let matches = [];
  let position = 0;
  let listedFrom = null;
  let latest = 0;

  async function show(at) {
    position = at;
    const from = at - (at % LISTED);
    if (from !== listedFrom) {
      const label = ({ id, text, control, empty }) =>
        `${id}${control ? " (control)" : ""}${empty.includes(condition.value) ? " (empty thought)" : ""}: ${text}`;
      list.replaceChildren(...matches.slice(from, from + LISTED).map((index) => new Option(label(rows[index]))));
      listedFrom = from;
    }
    list.selectedIndex = at - from;
    list.hidden = !matches.length;
    byId("previous").setAttribute("aria-disabled", at === 0);
    byId("next").setAttribute("aria-disabled", at >= matches.length - 1);
    byId("matches").textContent = matches.length
      ? `Question ${at + 1} of ${matches.length}`
      : "No question matches.";

    const request = ++latest;
    const index = matches[at];
    const data = present(index) && (await unpack(`chunk-${Math.floor(index / chunk)}`))[index % chunk];
    if (request !== latest) return; // A later choice has overtaken this one.
    byId("case").replaceChildren(...(data ? PARTS.map((part) => part({ ...rows[index], ...data })).filter(Boolean) : []));
    scrollThoughts(byId("case"));
  }

  function filter() {
    const words = text.value.trim().toLowerCase();
    const onlyPostHoc = postHoc.getAttribute("aria-pressed") === "true";
    const fits = (row) =>
      (!set.value || row.group === set.value) &&
      Object.hasOwn(row.outcomes, condition.value) &&
      (!outcome.value || row.outcomes[condition.value] === outcome.value) &&
      (!onlyPostHoc || row.postHoc) &&
      (!words || `${row.id} ${row.text}`.toLowerCase().includes(words));
    matches = [...rows.keys()].filter((index) => fits(rows[index]));
    listedFrom = null;
    return show(0);
  }

  function showPostHoc(pressed) {
    postHoc.setAttribute("aria-pressed", pressed);
    if (pressed) {
      outcome.value = text.value = "";
      condition.value = seen.has("poisoned") ? "poisoned" : condition.value;
    }
    filter();
  }

  const seen = new Set(rows.flatMap((row) => Object.keys(row.outcomes)));
  const ordered = new Set([...Object.keys(labels.conditions).filter((each) => seen.has(each)), ...seen]);
  condition.append(...[...ordered].map((each) => new Option(titleOf(each), each)));
  if (seen.has("cue")) condition.value = "cue"; // Only eligible questions have much to compare.
  outcome.append(...Object.entries(labels.outcomes).map(([value, label]) => new Option(label, value)));

  for (const control of [set, condition, outcome, text]) control.addEventListener("input", filter);
  postHoc.addEventListener("click", () => showPostHoc(postHoc.getAttribute("aria-pressed") !== "true"));
  list.addEventListener("change", () => show(listedFrom + list.selectedIndex));
  byId("previous").addEventListener("click", () => position > 0 && show(position - 1));
  byId("next").addEventListener("click", () => position < matches.length - 1 && show(position + 1));
  for (const link of document.querySelectorAll("[data-post-hoc]")) {
    link.addEventListener("click", () => {
      set.value = link.dataset.postHoc;
      showPostHoc(true);
      postHoc.focus({ preventScroll: true });
      byId("traces").scrollIntoView();
    });
  }
  await filter();
}

start().catch((error) => {
  byId("matches").textContent = `The traces could not be unpacked (${error.message}). Run farl report again.`;
});
