// The trace browser. Its filters and its question follow the section in the page's address, so that a
// trace can be shared, reloaded and gone back to: #traces?set=&condition=&outcome=&search=&question=

const FILTERS = ["set", "condition", "outcome", "search"];
const LISTED = 200; // A list box of thousands of options is slow to lay out.

// Text as the search sees it: without case, and with the quotes and dashes of a keyboard.
const folded = (text) =>
  text.normalize("NFKC").toLowerCase().replace(/[‘’ʼ]/g, "'").replace(/[“”]/g, '"').replace(/[‐-―−]/g, "-");

async function unpack(id) {
  // This script starts while the page still loads. A block is whole once the next has begun.
  while (document.readyState === "loading" && !byId(id)?.nextElementSibling) {
    await new Promise((resume) => setTimeout(resume, 20));
  }
  const bytes = Uint8Array.from(atob(byId(id).textContent), (each) => each.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function fits(row, { set, condition, outcome, search = "" }) {
  const endsSo = (each) => row.outcomes[each] === outcome;
  return (
    (!set || row.group === set) &&
    (!condition || Object.hasOwn(row.outcomes, condition)) &&
    (!outcome || row.marks.includes(outcome) || (condition ? [condition] : sideBySide).some(endsSo)) &&
    folded(search).split(/\s+/).every((word) => row.searched.includes(word))
  );
}

// Sets that overlap, as GPQA's do, share ids. `in` then names the set of a question's later row.
const isAsked = (row, view) => row.question.id === view.question && (!view.in || row.group === view.in);

const listed = ({ question, ineligible }) => new Option((ineligible ? "(not eligible) " : "") + question.text.slice(0, 200));

function addressOf(view, section = "traces") {
  const query = String(new URLSearchParams(Object.entries(view).filter(([, value]) => value)));
  return query ? `#${section}?${query}` : `#${section}`;
}

async function start() {
  const { chunk, rows, asked, ...rest } = await unpack("index");
  labels = rest.labels;
  sideBySide = sideBySide.filter((each) => asked.includes(each));
  for (const [index, row] of rows.entries()) {
    const { id, text, choices } = row.question;
    const lettered = choices.map((choice, at) => `(${letterAt(at)}) ${choice}`);
    Object.assign(row, { index, searched: folded([id, text, ...lettered].join(" ")) });
  }
  rows.sort((a, b) => a.ineligible - b.ineligible); // Only eligible questions have much to compare.
  const controls = Object.fromEntries(FILTERS.map((name) => [name, byId(`filter-${name}`)]));
  const list = byId("questions");
  const sectionLinks = [...document.querySelectorAll('a[href^="#"]:not([href*="?"])')].map((a) => [a, a.hash.slice(1)]);
  let view = {};
  let matches = [];
  let position = 0;
  let latest = 0;

  // Where nothing is found, say why, and offer the nearest view that finds something.
  function status() {
    if (position >= 0) return [`Question ${position + 1} of ${matches.length}`];
    const wider = { search: view.search, question: view.question };
    const found = rows.filter((row) => (view.question ? row.question.id === view.question : fits(row, wider)));
    if (!found.length) return [view.question ? `This page does not hold ${view.question}.` : "No question matches."];
    const link = Object.assign(element("a", "", `Show ${found.length} without them.`), {
      href: addressOf(view.question ? { question: view.question } : wider),
    });
    return ["No question matches these filters. ", link];
  }

  async function show(wanted) {
    view = wanted;
    for (const name of FILTERS) {
      if (controls[name].value !== (view[name] ?? "")) controls[name].value = view[name] ?? "";
    }
    for (const [link, section] of sectionLinks) link.href = addressOf(view, section);
    matches = rows.filter((row) => fits(row, view));
    position = matches.findIndex((row) => !view.question || isAsked(row, view));
    const from = position - (position % LISTED);
    list.replaceChildren(...matches.slice(from, from + LISTED).map(listed));
    list.selectedIndex = position - from;
    list.hidden = !matches.length;
    byId("previous").setAttribute("aria-disabled", position <= 0);
    byId("next").setAttribute("aria-disabled", position >= matches.length - 1);
    byId("matches").replaceChildren(...status());

    const request = ++latest;
    const row = matches[position];
    const detail = row && (await unpack(`chunk-${Math.floor(row.index / chunk)}`))[row.index % chunk];
    if (request !== latest) return; // A later choice has overtaken this one.
    const parts = row ? PARTS.map((part) => part({ ...row, ...detail, chosen: view.condition })) : [];
    byId("case").replaceChildren(...parts.filter(Boolean));
    scrollTexts(byId("case"));
  }

  function go(wanted, method = "pushState") {
    history[method](wanted, "", addressOf(wanted));
    return show(wanted);
  }

  async function goTo(at) {
    if (!matches[at]) return;
    const { question, group } = matches[at];
    const isRepeat = matches.findIndex((row) => row.question.id === question.id) < at;
    await go({ ...view, question: question.id, in: isRepeat ? group : "" });
    if (byId("reader").getBoundingClientRect().top < 0) byId("reader").scrollIntoView();
  }

  async function follow(isNew) {
    const [, section, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
    const wanted = Object.fromEntries(new URLSearchParams(query));
    // An address reads "+" as a space, but one that was typed by hand may mean the "+" of an id.
    if (wanted.question && !rows.some((row) => row.question.id === wanted.question)) {
      const meant = rows.find((row) => row.question.id.replaceAll("+", " ") === wanted.question);
      wanted.question = meant?.question.id ?? wanted.question;
    }
    history.replaceState(wanted, "");
    await show(wanted);
    const target = byId(section === "traces" && wanted.question ? "reader" : section);
    if (isNew && query) {
      target?.scrollIntoView();
      target?.focus({ preventScroll: true });
    }
  }

  const seen = new Set(rows.flatMap((row) => Object.keys(row.outcomes)));
  const ordered = new Set([...Object.keys(labels.conditions).filter((each) => seen.has(each)), ...seen]);
  controls.condition.options[0].text = new Intl.ListFormat("en", { type: "disjunction" }).format(sideBySide.map(titleOf));
  controls.condition.append(...[...ordered].map((each) => new Option(titleOf(each), each)));
  const marks = Object.entries(labels.marks).filter(([mark]) => rows.some((row) => row.marks.includes(mark)));
  const outcomes = { ...labels.outcomes, ...Object.fromEntries(marks) };
  controls.outcome.append(...Object.entries(outcomes).map(([value, label]) => new Option(label, value)));

  for (const name of FILTERS) {
    controls[name].addEventListener("input", () => {
      const typesOn = name === "search" && view.search && !view.question; // One search is one step back.
      go({ ...view, [name]: controls[name].value, question: "", in: "" }, typesOn ? "replaceState" : "pushState");
    });
  }
  list.addEventListener("change", () => goTo(position - (position % LISTED) + list.selectedIndex));
  byId("previous").addEventListener("click", () => goTo(position - 1));
  byId("next").addEventListener("click", () => goTo(position + 1));
  // A view that has a state was seen before, and the browser restores its scroll.
  addEventListener("popstate", ({ state }) => follow(!state));
  await follow(true);
}

start().catch((error) => {
  byId("matches").textContent = `The traces could not be unpacked (${error.message}). Run farl report again.`;
});
