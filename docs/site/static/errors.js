// Leads from a pasted error or a few plain words to a chapter. Sphinx's own search wants every word of a query on
// one page, which a whole error line never has. ERROR_INDEX and the rule come from sparsewise.course.error_index.

function hasPattern(text, pattern) {
  return pattern !== "" && new RegExp(pattern, "i").test(text);
}

function findProblems(pasted) {
  const text = pasted.toLowerCase().trim().replace(/\s+/g, " ");
  const { problems, shortestPart, anError } = ERROR_INDEX;
  const raised = problems.filter((problem) => hasPattern(text, problem.errorPattern));
  if (raised.length) return raised;
  const quoted = problems.filter(
    (problem) => text.length >= shortestPart && problem.lines.join(" ").toLowerCase().includes(text),
  );
  if (hasPattern(text, anError)) return quoted;
  return [...new Set([...quoted, ...problems.filter((problem) => hasPattern(text, problem.symptomPattern))])];
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function link(page, text) {
  return element("a", { href: `${document.documentElement.dataset.content_root}${page}.html` }, text);
}

function describe(problem) {
  const links = Object.entries(problem.chapters).map(([name, title]) =>
    element("p", {}, link(`notebooks/${name}`, title)),
  );
  const advice = problem.advice.split("`").map((part, i) => (i % 2 ? element("code", {}, part) : part));
  return element("div", { className: "error-match" }, ...links, element("p", {}, ...advice));
}

function answer(pasted) {
  const found = findProblems(pasted).map(describe);
  if (found.length || !pasted.trim()) return found;
  const wayOn = [
    "The index of errors has nothing like that. Try a few plain words, read ",
    link("docs/errors", "the whole index"),
    ", or let ",
    link("docs/diagnose", "sw.diagnose"),
    " examine your own loop.",
  ];
  return [element("p", { className: "error-unknown" }, ...wayOn)];
}

document.addEventListener("DOMContentLoaded", () => {
  const matches = element("div", { className: "error-matches", ariaLive: "polite" });
  const results = document.getElementById("search-results");
  if (results) {
    matches.append(...answer(new URLSearchParams(location.search).get("q") ?? ""));
    results.before(matches);
  }

  const introduction = document.querySelector("#index-of-errors > p, #if-you-came-with-a-problem > p");
  if (introduction) {
    const prompt = "Paste your error here, or say what you see";
    const box = element("textarea", { className: "error-box", placeholder: prompt, ariaLabel: prompt });
    box.addEventListener("input", () => matches.replaceChildren(...answer(box.value)));
    introduction.after(box, matches);
  }
});
