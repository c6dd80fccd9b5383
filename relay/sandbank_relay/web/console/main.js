// Signs the user in, and shows one of three screens: the sign-in form, all sessions, or one session.
import { connect, explain } from "./data/relay.js";
import { h, mount, redraw } from "./ui/dom.js";
import { SessionScreen } from "./views/session.js";
import { SessionsScreen } from "./views/sessions.js";
import { signInScreen } from "./views/signin.js";

const ICON = new URL("icon.svg", import.meta.url).href;
const page = document.documentElement;
let screen;

function show(next) {
  screen?.stop?.();
  screen = next;
  redraw();
}

/** The token is kept for this tab only, so that reloading does not sign out. */
function enter(token, session, { isNewPage = false } = {}) {
  history[isNewPage ? "pushState" : "replaceState"]({ session }, "");
  sessionStorage.setItem("sandbank", JSON.stringify({ token, session }));
  document.title = `${session || "Sessions"} · Sandbank`;
  show(session ? new SessionScreen(token, session) : new SessionsScreen(token, (id) => enter(token, id, { isNewPage: true })));
}

function signOut(problem, session) {
  sessionStorage.removeItem("sandbank");
  document.title = "Sandbank console";
  show(signInScreen(signIn, problem, session));
}

/** Returns a sentence about the problem if signing in fails. */
async function signIn(token, session) {
  try {
    await connect(token, session)(session ? "session.agents" : "ops.sessions");
    enter(token, session);
  } catch (error) {
    if (error.reason !== "unauthorized") return explain(error);
    return session
      ? "That token does not open that session."
      : "That is not the admin or the viewer token. A session token needs its session too.";
  }
}

async function start() {
  const fragment = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B"));
  history.replaceState(null, "", location.pathname);
  const kept = JSON.parse(sessionStorage.getItem("sandbank"));
  const session = fragment.get("session");
  if (fragment.get("token")) {
    const problem = await signIn(fragment.get("token"), session);
    if (problem) signOut(problem, session);
  } else if (kept) enter(kept.token, session ?? kept.session);
  else signOut(null, session);
}

function switchTheme() {
  const isDark = (page.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  page.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("sandbank-theme", page.dataset.theme);
}

function view() {
  const listSessions = () => enter(JSON.parse(sessionStorage.getItem("sandbank")).token, null, { isNewPage: true });
  return [
    h("header.top", null,
      h("span.brand", null, h("img", { src: ICON, alt: "" }), h("span", null, "Sandbank")),
      h("div.heading", null, screen?.heading?.(listSessions)),
      h("button.quiet", { onclick: switchTheme, "aria-label": "Switch between light and dark", title: "Light or dark" }, "◐"),
      screen?.stop && h("button.quiet", { onclick: () => signOut() }, "Sign out")),
    screen?.view(),
  ];
}

if (localStorage.getItem("sandbank-theme")) page.dataset.theme = localStorage.getItem("sandbank-theme");
addEventListener("hashchange", start);
addEventListener("popstate", ({ state }) => {
  const kept = JSON.parse(sessionStorage.getItem("sandbank"));
  if (state && kept) enter(kept.token, state.session);
});
addEventListener("resize", redraw);
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const isTyping = event.target.matches("input, textarea, select");
  if (event.key === "/" && !isTyping) {
    event.preventDefault();
    document.querySelector(".search")?.focus();
  } else if (event.key === "Escape" || !isTyping) screen?.pressed?.(event.key);
});
mount(document.getElementById("app"), view);
start();
