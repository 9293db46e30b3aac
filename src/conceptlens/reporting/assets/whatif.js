// Lights a concept's players, and shows the scores for the players that are switched on.
// A mask is an array of booleans, since a game may have more players than an integer has bits.
"use strict";

document.querySelectorAll("[data-game]").forEach((root) => {
  const game = JSON.parse(root.querySelector("script").textContent);
  const all = (selector) => [...root.querySelectorAll(selector)];
  const players = all("[data-player]");
  const switches = all("[role=switch]");
  const concepts = all("[data-concept]");
  const present = Array(game.players).fill(true);
  const { listed, table, offset, scale, missing } = game.scores;
  const bytes = table && new DataView(Uint8Array.from(atob(table), (c) => c.charCodeAt(0)).buffer);
  const digits = new Intl.NumberFormat("en", {
    minimumFractionDigits: game.decimals,
    maximumFractionDigits: game.decimals,
  });
  let chosen = game.readable ? 0 : null;

  // The only place that knows the model's scores. Undefined means that the page has none.
  function modelScore() {
    const key = present.map((on, k) => Number(on || game.inert.includes(k))).join("");
    if (key in listed || !bytes) return listed[key];
    const index = present.reduce((sum, on, k) => sum + on * 2 ** k, 0);
    return offset + scale * bytes.getFloat32(4 * index, true);
  }

  const fires = ([kind, members]) => members[kind === "and" ? "every" : "some"]((k) => present[k]);
  // Each of "the others" adds its own share.
  const adds = ([kind, members, effect, shares]) =>
    kind === "others" ? shares.reduce((sum, share, k) => sum + share * present[members[k]], 0) : effect;
  const format = (value) => digits.format(value).replace(/^-(?=[0.]*$)/, "").replace("-", "−");
  const show = (name, text) => (root.querySelector(`[data-show=${name}]`).textContent = text);

  function probability(logOdds) {
    const percent = 100 / (1 + Math.exp(-logOdds));
    return percent > 99.9 ? ">99.9%" : percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`;
  }

  function update() {
    const score = modelScore();
    const sum = game.concepts.filter(fires).reduce((total, each) => total + adds(each), game.intercept);
    show("model", score === undefined ? "unknown" : format(score));
    if (game.isLogOdds) show("probability", score === undefined ? "unknown" : probability(score));
    show("missing", score === undefined ? missing : "");
    show("sum", format(sum));
    players.forEach((each) => each.classList.toggle("off", !present[each.dataset.player]));
    switches.forEach((each) => each.setAttribute("aria-checked", present[each.dataset.player]));
    concepts.forEach((each) => each.classList.toggle("idle", !fires(game.concepts[each.dataset.concept])));
  }

  function light(index) {
    const [, members, effect] = game.concepts[index] ?? [null, [], 0];
    players.forEach((each) => each.classList.toggle("lit", members.includes(+each.dataset.player)));
    root.classList.toggle("positive", effect >= 0);
    root.classList.toggle("negative", effect < 0);
    root.querySelector(".input").classList.toggle("lighting", index !== null);
  }

  // A long input scrolls in its own box. Only that box moves, so the pointer keeps its concept.
  function reveal() {
    const first = switches.find((each) => each.classList.contains("lit"));
    if (!first) return;
    const box = first.parentElement;
    const top = first.getBoundingClientRect().top - box.getBoundingClientRect().top;
    if (top < 0 || top + first.offsetHeight > box.clientHeight) box.scrollTop += top - 32;
  }

  function choose(index) {
    chosen = index;
    concepts.forEach((each) => each.setAttribute("aria-pressed", +each.dataset.concept === index));
    light(index);
  }

  function flip(element) {
    present[element.dataset.player] = !present[element.dataset.player];
    update();
  }

  // The switches are one stop for the Tab key, however many they are; arrows move among them.
  function onKey(event) {
    const at = switches.indexOf(event.target);
    const forward = getComputedStyle(event.target).direction === "rtl" ? -1 : 1;
    const step = { ArrowRight: forward, ArrowLeft: -forward, ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) switches.at((at + step) % switches.length).focus();
    else if (event.key === " " || event.key === "Enter") flip(event.target);
    else return;
    event.preventDefault();
  }

  const rove = (target) => switches.forEach((each) => (each.tabIndex = each === target ? 0 : -1));

  players.forEach((each) => each.addEventListener("click", () => flip(each)));
  switches.forEach((each) => {
    each.addEventListener("keydown", onKey);
    each.addEventListener("focus", () => rove(each));
  });
  concepts.forEach((each) => {
    const index = +each.dataset.concept;
    each.addEventListener("click", () => choose(chosen === index ? null : index));
    for (const name of ["pointerenter", "focus"]) {
      each.addEventListener(name, () => {
        light(index);
        reveal();
      });
    }
    for (const name of ["pointerleave", "blur"]) each.addEventListener(name, () => light(chosen));
  });
  all("[data-set]").forEach((button) =>
    button.addEventListener("click", () => {
      present.fill(button.dataset.set === "on");
      update();
    }),
  );

  rove(switches[0]);
  choose(chosen);
  reveal();
  update();
});
