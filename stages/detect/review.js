"use strict";
// A mark is {mark, name}. An image has its own mark, or else its group's.
const data = JSON.parse(document.getElementById("data").textContent);
const items = [...document.querySelectorAll(".item")];
const storeKey = `pvit-marks-${data.id}`;
let marks = {};
let saved = true;

function load() {
  try {
    marks = JSON.parse(localStorage.getItem(storeKey)) ?? {};
  } catch {
    saved = false;
  }
}

function setMark(item, mark) {
  if (mark) marks[item.dataset.key] = mark;
  else delete marks[item.dataset.key];
  try {
    localStorage.setItem(storeKey, JSON.stringify(marks));
  } catch {
    saved = false;
  }
  draw();
}

const ownMark = (item) => marks[item.dataset.key];
const markOf = (item) => ownMark(item) ?? marks[item.closest("section").id];
const guess = (item) => markOf(item)?.name ?? data.classes[item.dataset.guess];

function choose(item, mark) {
  setMark(item, mark === "known" ? { mark, name: guess(item) } : { mark });
}

// Every marked image, pictured or not, as a row of the CSV.
function* markedRows() {
  for (const [section, images] of data.sections) {
    for (const [path, digest] of images) {
      const { mark, name } = marks[digest] ?? marks[section] ?? {};
      if (mark && mark !== "skip") yield [path, mark, name ?? "", digest];
    }
  }
}

function draw() {
  const names = [...new Set([...data.classes, ...Object.values(marks).flatMap((m) => m.name ?? [])])];
  for (const item of items) {
    const { mark = "", name } = markOf(item) ?? {};
    item.dataset.state = mark;
    for (const button of item.querySelectorAll("button")) {
      const pressed = button.value === mark && (ownMark(item) ? "true" : "mixed");
      button.setAttribute("aria-pressed", pressed);
    }
    const select = item.querySelector("select");
    select.hidden = mark !== "known";
    if (select.hidden) continue;
    // Filled only when need be, since there may be a thousand classes.
    if (names.some((each, at) => select.options[at]?.value !== each)) {
      select.replaceChildren(...names.map((each) => new Option(each, each)), new Option("New class…", ""));
    }
    select.value = name;
  }
  for (const link of document.querySelectorAll("nav a")) {
    const { mark = "", name } = marks[link.hash.slice(1)] ?? {};
    link.dataset.state = mark;
    link.querySelector(".state").textContent = name ?? mark;
  }
  const counts = { known: 0, unknown: 0 };
  for (const [, mark] of markedRows()) counts[mark]++;
  const [unknown, known] = [counts.unknown, counts.known].map((n) => n.toLocaleString("en"));
  const warning = saved ? "" : " This browser does not keep marks: download them before you leave.";
  document.getElementById("count").textContent = `Marked: ${unknown} unknown, ${known} known.${warning}`;
  document.getElementById("download").disabled = !(counts.known + counts.unknown);
}

function cell(text) {
  const guarded = data.formulaStarts.includes(text[0]) ? `'${text}` : text;
  return /[",;\r\n]/.test(guarded) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
}

function download() {
  const lines = [data.columns, ...markedRows()].map((row) => `${row.map(cell).join(",")}\r\n`);
  // Without the byte order mark, Excel does not read the file as UTF-8.
  const file = new Blob(["\ufeff", lines.join("")], { type: "text/csv" });
  const link = document.createElement("a");
  Object.assign(link, { href: URL.createObjectURL(file), download: "marks.csv" }).click();
}

// Focus the next item before (-1) or after (1) this one, of those that match.
function move(item, step, selector) {
  const start = items.indexOf(item);
  const ahead = step > 0 ? items.slice(start + 1) : items.slice(0, Math.max(start, 0)).reverse();
  const next = ahead.find((each) => each.matches(selector));
  next?.closest("details")?.setAttribute("open", "");
  next?.focus();
}

const KEYS = {
  u: (item) => item && choose(item, "unknown"),
  k: (item) => item && choose(item, "known"),
  s: (item) => item?.matches("article") && choose(item, "skip"),
  x: (item) => item && setMark(item, null),
  c: (item) => item?.querySelector("select").focus(),
  n: (item) => move(item, 1, "header"),
  p: (item) => move(item, -1, "header"),
  arrowright: (item) => move(item, 1, "*"),
  arrowleft: (item) => move(item, -1, "*"),
  d: () => document.getElementById("download").click(),
};

document.addEventListener("keydown", (event) => {
  const item = event.target.closest(".item");
  if (event.target.matches("select")) {
    if (event.key === "Escape") item.focus();
    return;
  }
  const action = KEYS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action(item);
});

for (const item of items) {
  for (const button of item.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      if (ownMark(item)?.mark === button.value) setMark(item, null);
      else choose(item, button.value);
    });
  }
  const select = item.querySelector("select");
  select.addEventListener("change", () => {
    const name = select.value || prompt("The name of the new class")?.trim();
    if (name) setMark(item, { mark: "known", name });
    else draw();
  });
}

for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    const section = document.querySelector(link.hash);
    section.scrollIntoView();
    section.querySelector(".item")?.focus({ preventScroll: true });
  });
}

document.getElementById("download").addEventListener("click", download);
// The page may be open in a second tab.
window.addEventListener("storage", () => {
  load();
  draw();
});
load();
draw();
