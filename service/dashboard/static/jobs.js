import { keepLive, showAddress } from "./live.js";

const filter = document.getElementById("filter");
filter.addEventListener("input", () => showAddress(`/?${new URLSearchParams(new FormData(filter))}`));
filter.addEventListener("submit", (event) => event.preventDefault());
keepLive();
