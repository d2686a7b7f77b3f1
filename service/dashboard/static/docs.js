// Lets "Try it out" write with the dashboard's login. `ui` is the Swagger UI that FastAPI's page creates.
import { csrfHeader } from "./api.js";

ui.getConfigs().requestInterceptor = (request) => {
  Object.assign(request.headers, csrfHeader());
  return request;
};
